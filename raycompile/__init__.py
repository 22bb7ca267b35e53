"""``torch.compile(model, backend="raycompile")``: Inductor's kernels, built on Ray actors.

Importing this package starts nothing, and imports neither torch nor Ray.
"""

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
]


def enable() -> None:
    """Also serve ``backend="inductor"``, ``compile_fx`` and ``standalone_compile`` in this process."""
    from raycompile.inductor import backend

    backend.serve_inductor()


def disable() -> None:
    """Undo :func:`enable`. ``backend="raycompile"`` keeps working."""
    from raycompile.inductor.core import context

    context.set_enabled(False)


def shutdown() -> None:
    """Leave the cluster and stop this process's helpers. A later compile connects again."""
    from raycompile.client import registry

    registry.close_all()
