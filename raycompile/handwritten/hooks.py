"""Hooks on Triton's slow paths. None is on the way of a kernel that is already loaded and tuned."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from raycompile.report.counters import counters
from raycompile.settings import resolve
from raycompile.torch_api.hook import Hook, UnsupportedError

FEATURE = "handwritten_kernels"

_is_enabled = False


def set_enabled(is_enabled: bool) -> None:
    """Turning it on imports Triton."""
    global _is_enabled
    _is_enabled = is_enabled and _install()


@functools.cache
def _install() -> bool:
    try:
        importlib.import_module("triton")
        for hook in HOOKS:
            hook.check()
    except ImportError:
        return False
    except UnsupportedError as error:
        counters.add_reason(reason := f"unsupported_torch:{FEATURE}")
        counters.warn_once(reason, f"leaving hand-written kernels to Triton, because {error}")
        return False
    for hook in HOOKS:
        hook.install()
    return sys.platform == "linux"


def _if_enabled(module: str, name: str) -> Callable[..., Any]:
    """The work is imported at the first miss, since most programs that import Triton launch nothing."""

    def wrapper(original: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        if not _is_enabled or not (settings := resolve()).handwritten_kernels:
            return original(*args, **kwargs)
        work = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        if dynamo := sys.modules.get("torch._dynamo"):  # The launch may be at a graph break.
            work = dynamo.disable(work)
        return work(settings, original, *args, **kwargs)

    return wrapper


_COMPILE = ("self", "key", "signature", "device", "constexprs", "options", "attrs")
_BUILD = ("name", "src", "srcdir", "library_dirs", "include_dirs")
_TUNER = "triton.runtime.autotuner:Autotuner."

HOOKS = [
    Hook("triton.runtime.jit:JITFunction._do_compile", _COMPILE, _if_enabled("building", "compile_kernel")),
    Hook("triton.runtime.build:_build", _BUILD, _if_enabled("building", "build_launcher")),
    Hook(_TUNER + "prune_configs", ("self", "kwargs"), _if_enabled("autotuning", "prune_configs")),
    Hook(_TUNER + "_bench", ("self", "args", "config"), _if_enabled("autotuning", "time_config")),
]
