from unittest import mock

import pytest
import torch
from torch._dynamo import device_interface
from torch._inductor.graph import GraphLowering

from raycompile.tuning import answers
from tests.support.fake_timing import OnMeta


@pytest.fixture
def code_of(monkeypatch):
    """The modules that `work` loads. With `on_actors`, this process cannot lower a graph."""

    def run(work, on_actors=True):
        with monkeypatch.context() as patch:
            patch.setattr(GraphLowering, "save_output_code", (modules := []).append)
            if on_actors:
                patch.setattr(GraphLowering, "run", None)
            work()
        return modules

    return run


@pytest.fixture
def timed_here(monkeypatch):
    """The inputs of each candidate that this process times. They have no memory."""
    found, time = [], answers._ChoiceTiming._time
    device_interface.get_interface_for_device("cuda")
    monkeypatch.setitem(device_interface.device_interfaces, "meta", device_interface.CudaInterface)

    def on_meta(timing, option, candidate, build):
        found.append((candidate, timing._question.given))
        with (
            OnMeta(),
            mock.patch.object(torch.Tensor, "to", lambda it, _: torch.empty_like(it, device="meta")),
        ):
            return time(timing, option, candidate, build)

    monkeypatch.setattr(answers._ChoiceTiming, "_time", on_meta)
    return found
