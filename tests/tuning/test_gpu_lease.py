import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from raycompile.tuning import gpu_lease


@pytest.mark.parametrize(
    ("model", "name"),
    [("NVIDIA A100-SXM4-40GB", "GPU-12ab"), ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "MIG-12ab")],
)
def test_a_gpu_that_is_known_by_index_is_lent_under_its_uuid(monkeypatch, model, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(
        "torch.cuda.get_device_properties", lambda _: SimpleNamespace(name=model, uuid="12ab")
    )
    assert gpu_lease._describe(0).name == name


def test_timings_go_on_once_another_threads_work_is_cancelled():
    gpu_lease.hold_timings_until(work := Future())
    (waiting := threading.Thread(target=gpu_lease.wait_for_other_threads, daemon=True)).start()
    waiting.join(0.2)
    assert waiting.is_alive()
    work.cancel()
    waiting.join(30)
    assert not waiting.is_alive()
