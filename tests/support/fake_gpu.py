"""Makes Inductor believe in an H100, so that real codegen and real ptxas run on a machine without one.

Tensors are fake and nothing is launched. This shows routing, keys and installation; tests/gpu shows results.
"""

import itertools
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.backends.registry import lookup_backend
from torch._dynamo.device_interface import CudaInterface
from torch._subclasses.fake_tensor import FakeTensorMode

from raycompile.graph.actor import cpu_constants
from raycompile.graph.remote import target
from raycompile.torch_api.hook import are_installed
from tests.support import fake_timing
from tests.support.kernels import matmul_relu
from tests.support.stub_driver import FOR_CUDA_STUB

FEW_CANDIDATES = {
    "max_autotune_gemm": True,
    "benchmark_epilogue_fusion": False,
    "test_configs.max_mm_configs": 3,
}
DESCEND = {"coordinate_descent_tuning": True}

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
    clock_rate=1980000,
    warp_size=32,
)


def _properties(device=0):
    index = device if isinstance(device, int) else torch.device(device or "cuda").index
    return SimpleNamespace(**vars(H100), uuid=index or 0)


def _forget_what_torch_knows():
    from torch._inductor import codecache, utils
    from torch._inductor.runtime.hints import DeviceProperties
    from torch.utils import _triton

    for module in (_triton, utils, DeviceProperties, codecache.CacheBase):
        for name in vars(module):
            if hasattr(function := getattr(module, name), "cache_clear"):
                function.cache_clear()


def install(monkeypatch, has_cuda_stub=False):
    """Returns what to call after `monkeypatch` is undone."""
    import triton
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        is_active=lambda: True,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {
                "max_shared_mem": 232448,
                "multiprocessor_count": 132,
                "sm_clock_rate": 1980000,
                "mem_clock_rate": 2619000,
                "mem_bus_width": 5120,
            }
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr("raycompile.workers.cuda_stub.read_properties", lambda _: FOR_CUDA_STUB)
    fake_timing.install(monkeypatch)
    patterns, forget = joint_graph.lazy_init, install_device(monkeypatch)
    if has_cuda_stub:  # Autograd can trace then.
        monkeypatch.setattr(joint_graph, "lazy_init", patterns)
        monkeypatch.setattr(torch.cuda, "default_generators", target.Generators())
        for hook in () if are_installed(cpu_constants.HOOKS) else cpu_constants.HOOKS:
            hook.install()
    return forget


def turn_into_mi300(monkeypatch):
    """After `install`."""
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    monkeypatch.setattr(H100, "gcnArchName", "gfx942:sramecc+:xnack-")
    monkeypatch.setattr(H100, "warp_size", 64)
    monkeypatch.setattr(
        triton.runtime.driver.active, "get_current_target", lambda: GPUTarget("hip", "gfx942", 64)
    )
    _forget_what_torch_knows()


def set_device(monkeypatch, index):
    """After `install`: as a rank that has this one of eight GPUs."""
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        answer = lambda: index  # noqa: E731
        monkeypatch.setattr(owner, "current_device", answer if owner is torch.cuda else staticmethod(answer))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    FakeTensorMode.cache_clear()  # It remembers which GPU "cuda" was.


def install_device(monkeypatch):
    """The part that needs no Triton."""
    answers = {
        "is_available": True,
        "device_count": 2,
        "current_device": 0,
        "get_device_properties": H100,
        "get_device_capability": (9, 0),
        "get_device_name": H100.name,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
        "set_device": None,
        "_lazy_init": None,
        "synchronize": None,
        "mem_get_info": (70 * 2**30, 80 * 2**30),
        "get_raw_stream": 0,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    for name, answer in answers.items():
        stand_in = lambda *args, answer=answer, **kwargs: answer  # noqa: E731
        if name == "get_device_properties":
            stand_in = _properties
        monkeypatch.setattr(torch.cuda, name, stand_in, raising=False)
        for owner, method in itertools.product([CudaInterface, CudaInterface.Worker], [name, name[1:]]):
            if method in vars(owner):
                monkeypatch.setattr(owner, method, staticmethod(stand_in))
    monkeypatch.setattr("torch._subclasses.fake_tensor.init_gpu_context", lambda device: None)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    # It traces training patterns, and autograd needs a real device.
    monkeypatch.setattr("torch._inductor.fx_passes.joint_graph.lazy_init", lambda *args: None)
    _forget_what_torch_knows()
    return _forget_what_torch_knows


def compile_call(function, backend, *inputs, dynamic=False, **how):
    """Trace `function` and hand its graph to the backend."""

    def compile_and_discard(graph, inputs):
        results = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]
        lookup_backend(backend)(graph, inputs, **how)
        return lambda *inputs: results

    torch._dynamo.reset()
    torch.compile(function, backend=compile_and_discard, dynamic=dynamic)(*inputs)


def compile_frame(function):
    """As `compile_call` does, but Dynamo knows the backend as it traces, so the warm-up takes part."""
    from raycompile.frontend import pipeline

    def compile_and_discard(graph, *args, compile_graph=pipeline.compile_graph):
        results = [node.meta["example_value"] for node in graph.graph.output_node().args[0]]
        compile_graph(graph, *args)
        return lambda *inputs: results

    torch._dynamo.reset()
    with mock.patch.object(pipeline, "compile_graph", compile_and_discard):
        torch.compile(function, backend="raycompile")()


def compile_only(function, *shapes, backend="raycompile", device="cuda:0", dtype=torch.float32, **how):
    with FakeTensorMode(allow_non_fake_inputs=True):
        tensors = [torch.empty(shape, device=device, dtype=dtype) for shape in shapes]
    with torch.no_grad():
        compile_call(function, backend, *tensors, **how)


def tune_only(options, **how):
    """Tune a GEMM among three Triton candidates, with made-up timings. Returns those timed here."""
    timed = []

    def time_them(choices, *args, **kwargs):
        timed.extend(choice for choice in choices if "Triton" in type(choice).__name__)
        return {choice: 1.0 if choice in timed else 2.0 for choice in choices}

    target = "torch._inductor.select_algorithm.AlgorithmSelectorCache.benchmark_in_current_process"
    with mock.patch(target, side_effect=time_them):
        compile_only(
            matmul_relu, (64, 64), (64, 64), dtype=torch.float16, options=FEW_CANDIDATES | options, **how
        )
    return timed
