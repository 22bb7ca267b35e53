"""Inductor times whether to pad a matmul of unaligned sizes. This repeats that from a description of one."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.utils import preserve_rng_state
from torch._inductor.fx_passes import pad_mm
from torch._subclasses import FakeTensorMode

from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import example_sizes

_FACTORS = ("mat1", "mat2")


class Matmul(NamedTuple):
    """As JSON, it is the key of the decision."""

    operator: str

    tensors: list[tuple[list[int], list[int], str]]
    """The shape, strides and type of the two factors, and of any bias."""

    is_padded_for_free: dict[str, bool]
    """For each factor: whether the kernel that makes it could write it padded."""

    symbolic_sizes: list[int]
    """The examples of those that vary. Inductor pads none of them."""


def describe(match: Any, mat1: torch.Tensor, mat2: torch.Tensor, operator: Any, bias: Any = None) -> str:
    """It takes the arguments of Inductor's ``should_pad_bench_key``."""
    tensors = [
        (example_sizes(it.shape), example_sizes(it.stride()), str(it.dtype).removeprefix("torch."))
        for it in (mat1, mat2, bias)
        if it is not None
    ]
    is_free = {name: pad_mm.should_exclude_padding_time(match, name) for name in _FACTORS}
    symbolic = example_sizes(it for it in (*mat1.shape, *mat2.shape) if isinstance(it, torch.SymInt))
    return json.dumps(Matmul(operator.__name__, tensors, is_free, symbolic))


def measure(described: str) -> bool:
    """On the current GPU, unless Inductor's local cache has the answer."""
    matmul = Matmul(*json.loads(described))
    with FakeTensorMode():
        mat1, mat2, *bias = (
            torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cuda")
            for shape, strides, dtype in matmul.tensors
        )
    length_for = pad_mm.get_padded_length

    def padded_length(size: int, alignment: int) -> int:
        return 0 if size in matmul.symbolic_sizes else int(length_for(size, alignment))

    with preserve_rng_state(), mock.patch.object(pad_mm, "get_padded_length", padded_length):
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
