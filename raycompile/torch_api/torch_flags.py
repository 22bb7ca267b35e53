"""The settings of a process that change a timing: read on the asker, and put in force on the tuning actor."""

import functools
import pickle
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.runtime import benchmarking

FLAGS = (
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.conv.fp32_precision",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
_OPTIONS = (
    "inductor_default_autotune_warmup",
    "inductor_default_autotune_rep",
    "autotune_cudagraph_benchmarking",
    "autotune_cudagraph_benchmarking_iters",
)


def _place(flag: str) -> tuple[Any, str]:
    *parents, name = flag.split(".")
    return functools.reduce(getattr, parents, torch.backends), name


def flags(names: Sequence[str] = FLAGS) -> list[object]:
    return [getattr(*_place(flag)) for flag in names]


def set_flags(values: list[object], names: Sequence[str] = FLAGS) -> None:
    for flag, value in zip(names, values, strict=True):
        if getattr(*_place(flag)) != value:
            setattr(*_place(flag), value)


def flushes_denormals() -> bool:
    """Constants are folded in this thread. ``torch.set_flush_denormal`` has no getter."""
    return sys.float_info.min / 2 == 0


@functools.cache
def cudnn_version() -> int | None:
    try:
        return torch.backends.cudnn.version()  # type: ignore[no-any-return]
    except RuntimeError:  # It refuses a cuDNN that torch was not built for.
        return None


def read() -> tuple[object, ...]:
    return (
        type(benchmarking.benchmarker).__name__,
        torch.backends.cuda.preferred_blas_library().name.lower(),
        flags(),
        {name: getattr(config, name) for name in _OPTIONS if name in config._config},
    )


def apply(conditions: bytes) -> AbstractContextManager[Any]:
    """torch's flags stay set. Inductor's options hold within the returned context."""
    benchmarker, blas, values, options = pickle.loads(conditions)
    if benchmarker != type(benchmarking.benchmarker).__name__:
        raise LookupError(f"the asker times with {benchmarker}, and this node does not")
    if blas != torch.backends.cuda.preferred_blas_library().name.lower():
        torch.backends.cuda.preferred_blas_library(blas)
    set_flags(values)
    # Otherwise the scheduler's timer takes any error, a full GPU too, for a slow kernel.
    return config.patch({**options, "triton.disallow_failing_autotune_kernels_TESTING_ONLY": True})  # type: ignore[no-any-return]
