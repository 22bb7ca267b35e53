"""Made-up timings for the simulated GPU. All else in a trial is real, up to the launch itself."""

import functools
import json
import math
import os
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

BEST = {"XBLOCK": 32, "num_warps": 2}
ATEN_MS = 9
_launched = threading.local()


class TimingLog:
    """The test's side: what was timed on actors, and Python to run in each timing first."""

    def __init__(self, folder):
        self._log, self._fault = Path(folder, "timings"), Path(folder, "fault.py")

    def reset(self):
        self._log.write_text("")
        self._fault.write_text("")

    def set_fault(self, code):
        self._fault.write_text(code)

    def timings(self):
        return [SimpleNamespace(**json.loads(line)) for line in self._log.read_text().splitlines()]

    def record(self, timing):
        if self._log.exists():
            with self._log.open("a") as log:
                print(json.dumps(timing), file=log)
            exec(self._fault.read_text(), {"os": os, "torch": torch, **timing})


class OnMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            assert str(kwargs["device"]) in ("cuda", "cuda:0"), "a tuning process sees one GPU"
            kwargs["device"] = "meta"
        return function(*args, **kwargs)


def _make_launcher(result):
    def launcher(*args, **kwargs):
        _launched.result = result

    result.kernel.n_regs = 64
    vars(launcher).update(config=result.config, n_regs=64, n_spills=0, shared=0, store_cubin=False)
    launcher.cache_hash = result.kernel.hash
    return launcher


def _benchmark(_benchmarker, fn, *args, **kwargs):
    """Triton beats ATen, configs near BEST beat others, and no two timings are the same."""
    _launched.result = None
    fn()
    result = _launched.result
    if result is None and not isinstance(fn, functools.partial):
        return 0.0  # The cost of cloning a fusion's arguments.
    fields = {**result.config.kwargs, "num_warps": result.config.num_warps} if result else {}
    timing = {
        "kernel": result.kernel.name if result else "aten",
        "config": fields,
        "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "node": os.environ.get("TEST_NODE"),
        "pid": os.getpid(),
        "precision": torch.backends.cuda.matmul.fp32_precision,
    }
    if timing["node"]:
        TimingLog(os.environ["HOME"]).record(timing)
    distance = sum(abs(math.log2(fields.get(name, best) / best)) for name, best in BEST.items())
    return (1 + distance / 100 if result else ATEN_MS) + random.SystemRandom().random() / 1000


def install(monkeypatch):
    from torch._inductor.runtime import benchmarking, triton_heuristics

    for kind in (triton_heuristics.StaticTritonCompileResult, triton_heuristics.TritonCompileResult):
        monkeypatch.setattr(kind, "make_launcher", _make_launcher)
    monkeypatch.setattr(benchmarking.Benchmarker, "benchmark", _benchmark)
    monkeypatch.setattr(benchmarking.benchmarker, "__class__", benchmarking.InductorBenchmarker)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
    monkeypatch.setattr("raycompile.tuning.gpu_load.is_shared", lambda: False)


def take_over():
    """Make this process a tuning process with a simulated GPU, which can build no kernel."""
    from torch._dynamo import device_interface
    from triton.backends.nvidia.compiler import CUDABackend

    from tests.support import fake_gpu

    fake_gpu.install(pytest.MonkeyPatch())
    CUDABackend.make_cubin = None
    device_interface.get_interface_for_device("cuda")
    device_interface.register_interface_for_device("meta", device_interface.CudaInterface)
    OnMeta().__enter__()
