"""Which compilation the running code belongs to. Outside any, every hook passes straight through."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

from raycompile.compilation.compilation import Compilation
from raycompile.settings import resolve

_Value = TypeVar("_Value")

_compilation: ContextVar[Compilation | None] = ContextVar("raycompile_compilation", default=None)
_is_enabled = False


def set_enabled(is_enabled: bool) -> None:
    """For ``raycompile.enable()``: every use of Inductor is ours, whichever backend it came by."""
    global _is_enabled
    _is_enabled = is_enabled


def is_enabled() -> bool:
    return _is_enabled


def current() -> Compilation | None:
    """Under ``enable()`` Inductor can be entered anywhere, and a call outside a graph gets a new one."""
    compilation = _compilation.get()
    return Compilation(resolve()) if compilation is None and _is_enabled else compilation


def entered(compilation: Compilation) -> contextlib.AbstractContextManager[None]:
    return bound(_compilation, compilation)


def enter_for_good(compilation: Compilation) -> None:
    """For a thread that does nothing else."""
    _compilation.set(compilation)


@contextlib.contextmanager
def bound(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    """Give ``variable`` this value within the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
