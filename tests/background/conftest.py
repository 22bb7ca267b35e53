import pytest

import raycompile
from raycompile.background import checkpoints, pending
from raycompile.background.swap import Swap


@pytest.fixture(autouse=True)
def _nothing_is_left_pending():
    raycompile.configure(background=True)
    yield
    pending._end_all()
    checkpoints.replayed_frames.clear()


@pytest.fixture
def held(monkeypatch):
    """No call swaps by itself, so a test can force the moment with `raycompile.wait()`."""
    monkeypatch.setattr(Swap, "advance", lambda _: None)
