"""The background compiles of this process that have not been swapped in."""

import atexit
import math
import os
import time
import weakref

import torch

from raycompile.background.swap import Swap
from raycompile.torch_api.types import Compiled

MOST_PENDING = 64
_CHECK_S = 0.02

# Each with the function that Dynamo holds. Once that has gone, nobody needs the compile.
_swaps: dict[Swap, weakref.ref[Compiled]] = {}


def add(swap: Swap, function: Compiled) -> None:
    _swaps[swap] = weakref.ref(function)


def _current() -> list[Swap]:
    for swap, function in list(_swaps.items()):
        if function() is None or not swap.is_pending:
            swap.end()
            _swaps.pop(swap, None)
    return list(_swaps)


def advance(called: Swap) -> None:
    """The others get a turn too. One that is seldom called may hold an actor that waits for a timing."""
    for swap in _current():
        if swap is called or swap.has_news:
            swap.advance()


def has_room() -> bool:
    """A graph that is never called again stays pending until this finds no room."""
    if len(swaps := _current()) >= MOST_PENDING:
        for swap in swaps:
            swap.advance()
    return len(_current()) < MOST_PENDING


@torch.compiler.disable  # type: ignore[untyped-decorator]
def wait(timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while True:
        for swap in _current():
            swap.finish() if math.isinf(timeout_s) else swap.advance()
        if not _current() or time.monotonic() >= deadline:
            return not _swaps
        time.sleep(_CHECK_S)


@atexit.register
def _end_all() -> None:
    for swap in list(_swaps):
        swap.end()


def _leave_to_parent() -> None:
    """A fork hears nothing from the cluster, so its calls stay eager."""
    while _swaps:
        _swaps.popitem()[0].is_pending = False


os.register_at_fork(after_in_child=_leave_to_parent)
