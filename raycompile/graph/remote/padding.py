"""Inductor times whether to pad a matmul of unaligned sizes, and a graph actor has no GPU to time it on.

So the actor guesses, reports its guess and goes on. The driver times it meanwhile, with Inductor's own code.
If the guess was wrong, the graph is sent again with the answer.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo.utils import preserve_rng_state
from torch._inductor.fx_passes import pad_mm
from torch._inductor.utils import get_gpu_dram_gbps
from torch._subclasses import FakeTensorMode

from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import example_sizes

_FACTORS = ("mat1", "mat2")
_FAST_GB_PER_S = 4000  # Between the memory bandwidths of an H100 and an H200.


class Matmul(NamedTuple):
    """As JSON, it is the name of a guess or an answer."""

    operator: str

    tensors: list[tuple[list[int], list[int], str]]
    """The shape, strides and type of the two factors, and of any bias."""

    is_padded_for_free: dict[str, bool]
    """For each factor: whether the kernel that makes it could write it padded."""


def describe(match: Any, mat1: torch.Tensor, mat2: torch.Tensor, operator: Any, bias: Any = None) -> str:
    """It takes the arguments of Inductor's ``should_pad_bench_key``."""
    tensors = [
        (example_sizes(it.shape), example_sizes(it.stride()), str(it.dtype).removeprefix("torch."))
        for it in (mat1, mat2, bias)
        if it is not None
    ]
    is_free = {name: pad_mm.should_exclude_padding_time(match, name) for name in _FACTORS}
    return json.dumps(Matmul(operator.__name__, tensors, is_free))


def guess(described: str) -> bool:
    """On an H100, padding pays in 16 bits if the inner size or the number of columns is unaligned.

    An H200 copies fast enough that it also pays for the rows of a transposed left factor.
    """
    (left, left_strides, _), (right, _, dtype), *_ = Matmul(*json.loads(described)).tensors
    if len(right) != 2 or "16" not in dtype:
        return False
    has_unaligned_rows = left_strides[0] == 1 and left[0] % 8 != 0
    return any(size % 8 for size in right) or (has_unaligned_rows and get_gpu_dram_gbps() > _FAST_GB_PER_S)


def measure(described: str) -> bool:
    """On the current GPU, unless Inductor's local cache has the answer."""
    matmul = Matmul(*json.loads(described))
    with FakeTensorMode():
        mat1, mat2, *bias = (
            torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cuda")
            for shape, strides, dtype in matmul.tensors
        )
    with preserve_rng_state():
        return bool(pad_mm._should_pad(matmul, mat1, mat2, getattr(torch.ops.aten, matmul.operator), *bias))


def _is_padded_for_free(original: Callable[..., bool], match: Any, arg_name: str) -> bool:
    return match.is_padded_for_free[arg_name] if isinstance(match, Matmul) else original(match, arg_name)


HOOKS = [
    Hook(
        "torch._inductor.fx_passes.pad_mm:should_exclude_padding_time",
        ("match", "arg_name"),
        _is_padded_for_free,
    )
]
