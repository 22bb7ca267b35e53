import pytest


@pytest.fixture(scope="package", autouse=True)
def _needs_a_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
