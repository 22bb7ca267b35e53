import os

import pytest


@pytest.fixture(scope="package", autouse=True)
def _needs_a_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _other_tests_are_no_load(monkeypatch):
    """Tests that run side by side share the GPU, which would keep their graphs out of the store."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        monkeypatch.setattr("raycompile.compilation.untrusted_timings.note_use", lambda: None)
