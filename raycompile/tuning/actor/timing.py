"""Times one candidate with Inductor's own timers, in a process that has a CUDA context to lose."""

import os
import shutil
import timeit
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch
import torch._dynamo.testing  # For `get_args`.
import torch._inductor.lowering  # Registers the ATen candidates.
from torch._inductor.autotune_process import ExternKernelBenchmarkRequest
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from triton.runtime.errors import OutOfResources, PTXASError

from raycompile.jobs import archive
from raycompile.jobs.job import RejectedError
from raycompile.jobs.trial import Method, Timing, Trial
from raycompile.torch_api import torch_flags
from raycompile.torch_api.autotuner import fix_config
from raycompile.torch_api.types import TritonConfig
from raycompile.tuning.gpu_load import LoadWatch

_DEVICE = torch.device("cuda", 0)
_NO_ROOM = ("out of memory", "ALLOC_FAILED", "NOT_INITIALIZED")
_BAD_KERNEL = ("No valid triton configs", "CUDA", "Triton Error")
_LAUNCHES = 20
_SMALL_KERNEL_MS = 0.5  # A longer one hides any launch.


class _Derived(BaseException):
    pass


class Timer:
    """It touches the GPU only from the first trial on, so a process can fork after making one."""

    def __init__(self) -> None:
        self._load = LoadWatch()
        self._has_context = False

    def time(self, trial: Trial) -> Timing:
        if not self._has_context:
            torch.empty(1, device=_DEVICE)
            self._has_context = True
        if trial.method is Method.INIT_GPU:
            _load_libraries()
            return Timing(0.0)
        entry = os.path.join(os.environ["TRITON_CACHE_DIR"], os.path.basename(trial.entry))
        if trial.binary:
            index = f"__grp__{trial.function[:150]}.json"
            archive.install(trial.binary, archive.Destination(entry, triton_index=index))
        try:
            with torch_flags.apply(trial.conditions), torch.no_grad():
                timing = _METHODS[trial.method](trial, cloudpickle.loads(trial.subject))
                torch.cuda.synchronize()
        except (RuntimeError, OutOfResources, PTXASError) as error:
            if not _is_the_candidates_fault(error):
                raise
            raise RejectedError(str(error), type(error).__name__) from error
        finally:
            if trial.binary:
                shutil.rmtree(entry, ignore_errors=True)
        return replace(timing, was_disturbed=self._load.is_shared())

    @staticmethod
    def is_sound() -> bool:
        """After a fault in a kernel, every later call in the same CUDA context fails."""
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True


def _is_the_candidates_fault(error: Exception) -> bool:
    """Any doubt sends the decision back to its asker: a wrong verdict would give a slower model."""
    if isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _NO_ROOM):
        return False
    return not isinstance(error, RuntimeError) or any(words in str(error) for words in _BAD_KERNEL)


def _load_libraries() -> None:
    """This takes about a second, which is better spent while the first candidates build."""
    square = torch.randn(64, 64, device=_DEVICE, dtype=torch.float16)
    torch.mm(square, square)


def _time_request(trial: Trial, request: Any) -> Timing:
    for meta in (*request.input_tensor_meta, request.output_tensor_meta):
        if meta.device.type == "cuda":
            meta.device = _DEVICE
    if trial.source:
        module = PyCodeCache.load(trial.source)
        request.module_path, request.module_cache_key = module.__file__, module.key
    ms = request.benchmark()
    is_small_aten = isinstance(request, ExternKernelBenchmarkRequest) and ms < _SMALL_KERNEL_MS
    return Timing(ms, launch_ms=_launch_ms(request) if is_small_aten else 0.0)


def _launch_ms(request: ExternKernelBenchmarkRequest) -> float:
    inputs = (meta.to_tensor() for meta in request.input_tensor_meta)
    launch = request.make_run_fn(*inputs, out=request.output_tensor_meta.to_tensor())
    return 1000 * min(timeit.repeat(launch, number=1, repeat=_LAUNCHES))


def _time_config(trial: Trial, config: TritonConfig) -> Timing:
    module = PyCodeCache.load(trial.source)
    kernel = getattr(module, trial.function)
    result = kernel._precompile_config(config)
    ms = kernel.bench(result.make_launcher(), *module.get_args())
    return Timing(ms, derived=_derived(kernel, result))


def _derived(kernel: CachingAutotuner, result: Any) -> bytes:
    """The config that Inductor would go on to build, with half the reduction block."""

    def stop(config: TritonConfig) -> None:
        raise _Derived(config)

    kernel.compile_results, kernel._precompile_config, kernel._make_launchers = [result], stop, lambda: None
    try:
        kernel._dynamic_scale_rblock()
    except _Derived as derived:
        return bytes(cloudpickle.dumps(derived.args[0]))
    finally:
        del kernel._precompile_config, kernel._make_launchers
    return b""


def _time_fusion(trial: Trial, subject: Any) -> Timing:
    config, spills_allowed = subject
    module = PyCodeCache.load(f"{trial.source}\n# {os.urandom(8).hex()}")  # Inductor keeps one timing a file.
    fix_config(module.triton_, config)
    graph = SimpleNamespace(device_type="cuda", get_current_device_or_throw=lambda: _DEVICE)
    with V.set_graph_handler(graph):
        ms, _path = TritonScheduling.benchmark_codegened_module(None, module, spills_allowed)
    return Timing(ms)


_METHODS = {Method.REQUEST: _time_request, Method.CONFIG: _time_config, Method.FUSION: _time_fusion}
