"""The one place where hooks go in: all of them, or none."""

import functools
import importlib
import sys
import threading

import torch
from torch.utils._triton import has_triton_package

from raycompile.inductor.hook import UnsupportedError

_installing = threading.RLock()


def unsupported() -> str | None:
    """Put the hooks in, once. Returns why that cannot be done, if so."""
    with _installing:
        return _install()


@functools.cache
def _install() -> str | None:
    if sys.platform != "linux":
        return "raycompile supports only Linux"
    modules = ["graph_hooks", "cpp_hooks", "cpu", "gpu_library_hooks", "memory_hooks", "store_hooks"]
    modules += ["donation", "graph_keys", "registered", "backward.hooks"]
    if has_triton_package():
        modules += ["triton_hooks", "template_hooks", "fusion_hooks", "ahead_hooks", "search_hooks"]
        modules += ["repeat_hooks", "rehearsal", "triton_setup", "untrusted"]
    try:
        hooks = [hook for name in modules for hook in importlib.import_module(f"{__package__}.{name}").HOOKS]
        steps = [hook.prepare() for hook in hooks]
    except (UnsupportedError, ImportError) as error:
        return f"raycompile does not support torch {torch.__version__}: {error}"
    for step in steps:
        step()
    return None
