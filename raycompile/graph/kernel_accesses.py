"""A hook that spares a compile from finding out again and again what a user's Triton kernel writes to.

torch finds that by lowering the kernel to Triton's IR. It does so for each call of the kernel, in each of
several passes. The answer depends on the kernel, its constants and its tensors' dtypes alone.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.ir import TensorBox
from torch._subclasses import FakeTensor

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.torch_api.hook import Hook

_KNOWN_BY_REPR = (type(None), bool, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)


class _Answers(FeatureState):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)

        self.by_call: dict[object, tuple[object, object]] = {}
        """Each with its kernel, which is held so that no other can get its id."""


def _form(argument: Any) -> object | None:
    """All that the analysis sees of an argument. None if that is not known."""
    if type(argument) in (FakeTensor, TensorBox):
        return argument.dtype  # type: ignore[no-any-return]
    if type(argument) in _KNOWN_BY_REPR or isinstance(argument, sympy.Expr):
        return type(argument), repr(argument)
    return None


def _identify(
    original: Callable[..., object], kernel: object, kwargs: Mapping[str, object], descriptors: object
) -> object:
    forms = tuple((name, _form(it)) for name, it in kwargs.items())
    if (compilation := context.current()) is None or any(form is None for _, form in forms):
        return original(kernel, kwargs, descriptors)
    answers, call = compilation.state(_Answers).by_call, (id(kernel), forms, repr(descriptors))
    if call not in answers:
        answers[call] = kernel, original(kernel, kwargs, descriptors)
    return copy.deepcopy(answers[call][1])


_NAMES = "identify_accessed_tensors", "identify_mutated_tensors"  # From torch 2.14 on, and before.
_NAME = _NAMES[not hasattr(triton_kernel_wrap, _NAMES[0])]

HOOKS = [
    Hook(f"{triton_kernel_wrap.__name__}:{_NAME}", ("kernel", "kwargs", "tma_descriptor_metadata"), _identify)
]
