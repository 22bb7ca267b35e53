"""A simulated H100 for Triton's own launches, without Inductor. Builds are real, and launches are not."""

import math
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

BEST_BLOCK = 128
SHARED_BYTES = 2**14


class FakeTriton:
    """`launches` has each kernel's name and constants, and `runs` the length of each timing."""

    def __init__(self, monkeypatch):
        self.launches, self.runs, self.on_launch = [], [], lambda arguments: None
        loaded = (1, 1, 64, 0, 1024)
        utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES},
            load_binary=lambda *_: loaded,
        )
        driver = SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_benchmarker=lambda: self.do_bench,
            launcher_cls=self._launcher,
            utils=utils,
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        triton.compiler.CompiledKernel.__del__ = lambda _: None  # Kernels outlive this driver.
        gpu = SimpleNamespace(name="NVIDIA H100 80GB HBM3", multi_processor_count=132, major=9, minor=0)
        answers = {"current_device": 0, "synchronize": None, "is_current_stream_capturing": False}
        for name, answer in (answers | {"get_device_properties": gpu}).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr("raycompile.tuning.gpu_load.is_shared", lambda: False)

    def _launcher(self, source, _metadata):
        constants = {source.fn.arg_names[path[0]]: it for path, it in source.constants.items()}

        def launch(*args):
            self.launches.append((source.name, constants))
            self.on_launch(args[-len(source.fn.arg_names) :])

        return launch

    def do_bench(self, launch, quantiles, warmup=25, rep=100):
        """Each doubling or halving of BLOCK from the best costs 6%."""
        launch()
        self.runs.append(rep)
        return [1.06 ** abs(math.log2(self.launches[-1][1].get("BLOCK", 1) / BEST_BLOCK))] * len(quantiles)
