"""Finds changes that this process made to Inductor. The helper would lack them, and no key holds them."""

import contextlib
import operator
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch._inductor import lowering
from torch._inductor.codegen import common
from torch._inductor.fx_passes import post_grad
from torch._inductor.virtualized import V

_IMPORTED_BY_TORCH = ("torchgen", "triton", "sympy", "filelock", "tqdm", "dill", "typing_extensions")
_KERNEL_LIBRARIES = ("cutlass", "cutlass_library", "cutlass_cppgen", "ck4inductor", "flydsl")
STOCK = {"torch", "raycompile", *_IMPORTED_BY_TORCH, *_KERNEL_LIBRARIES, *sys.stdlib_module_names}
_STANDARD = ("aten", "prims")


def is_foreign(code: object) -> bool:
    if isinstance(code, FunctionType):
        module = code.__globals__.get("__name__")  # functools.wraps copies __module__.
    else:
        module = code.__module__ if isinstance(code, type) else None
    return (
        module is not None and module.partition(".")[0] not in STOCK and not module.startswith("namedtuple_")
    )


def is_standard(target: Any) -> bool:
    """A convolution's strides depend on cuDNN or oneDNN, which torch's C++ asks behind Inductor's back.

    An operator that has no lowering gets one that depends on the first graph to use it.
    """
    if getattr(target, "namespace", None) in _STANDARD:
        return target in lowering.lowerings and "convolution" not in target.name()
    return target is operator.getitem


def first_change() -> object | None:
    """A function or class from outside torch, which a graph of standard operators could reach."""
    return next(filter(is_foreign, _reachable()), None)


def _reachable() -> Iterator[object]:
    yield type(V.choices)
    for device in ("cpu", "cuda"):
        yield from vars(common.device_codegens[device]).values()
    for target, function in list(lowering.lowerings.items()):
        if getattr(target, "namespace", None) in _STANDARD:
            yield from _with_closure(function)
    for patterns in post_grad.pass_patterns:
        for entry in (entry for entries in patterns.patterns.values() for entry in entries):
            yield from _with_closure(getattr(entry, "handler", entry.extra_check))
    for name, module in list(sys.modules.items()):
        if name.startswith("torch._inductor."):
            for value in list(vars(module).values()):
                yield value
                if isinstance(value, type) and value.__module__ == name:
                    yield from (getattr(it, "__func__", it) for it in list(vars(value).values()))


def _with_closure(function: Any) -> Iterator[object]:
    yield function
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # It is empty.
            yield cell.cell_contents
