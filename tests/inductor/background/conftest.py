import pytest

import raycompile
from raycompile.inductor.background import pending
from raycompile.inductor.graphs.remote.dispatch import Dispatch


@pytest.fixture(autouse=True)
def _nothing_is_left_pending():
    raycompile.configure(background=True)
    yield
    pending._end_all()


@pytest.fixture
def held(monkeypatch):
    """No call swaps by itself, so a test can force the moment with `raycompile.wait()`."""
    monkeypatch.setattr(Dispatch, "is_ready", False)
