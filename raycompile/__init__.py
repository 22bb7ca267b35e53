"""``torch.compile(model, backend="raycompile")``: Inductor's kernels, built on Ray actors.

Importing this package starts nothing, and imports neither torch nor Ray.
"""

import math
import sys

from raycompile._version import __version__ as __version__
from raycompile.errors import (
    ClusterUnavailableError,
    CompileTimeoutError,
    RaycompileError,
    SettingError,
    WorkerCrashError,
)
from raycompile.report.counters import Stats, stats
from raycompile.settings import configure

__all__ = [
    "ClusterUnavailableError",
    "CompileTimeoutError",
    "RaycompileError",
    "SettingError",
    "Stats",
    "WorkerCrashError",
    "configure",
    "disable",
    "enable",
    "shutdown",
    "stats",
    "wait",
]


def enable() -> None:
    """Also serve ``backend="inductor"``, ``compile_fx``, ``standalone_compile`` and Triton's own kernels."""
    from raycompile.frontend import backend
    from raycompile.handwritten import hooks

    backend.serve_inductor()
    hooks.set_enabled(True)


def disable() -> None:
    """Undo :func:`enable`. ``backend="raycompile"`` keeps working."""
    from raycompile.compilation import context
    from raycompile.handwritten import hooks

    context.set_enabled(False)
    hooks.set_enabled(False)


def wait(timeout: float | None = None) -> bool:
    """Wait for the graphs that are compiling in the background, and swap them in.

    Returns False if ``timeout`` seconds ran out first. It can overrun by a swap or a compile in this process.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout is {timeout!r}. It must be None or a number of seconds, 0 or more.")
    pending = sys.modules.get("raycompile.background.pending")
    return pending is None or bool(pending.wait(math.inf if timeout is None else timeout))


def shutdown() -> None:
    """Leave the cluster and stop this process's helpers. A later compile connects again."""
    from raycompile.client import registry

    registry.close_all()
