"""``RAYCOMPILE_ENABLE=1``. torch calls ``on_torch_import``, an entry point, at the end of its own import.

This is outside the package, so that it costs nothing when the variable is unset, and so that it still works
in a helper that runs another release of the package.

``enable()`` imports Inductor, which takes seconds and reads the environment. So it is put off until the
program compiles something.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_COMPILER = "torch._inductor.compile_fx"


def on_torch_import() -> None:
    if os.environ.get("RAYCOMPILE_ENABLE", "").strip().lower() in ("", "0", "off", "false", "no"):
        return
    torch = sys.modules["torch"]
    for backend in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
        backend.__init__ = _after_enabling(backend.__init__)
    sys.meta_path.insert(0, _CompilerFinder())


@functools.cache
def _enable() -> None:
    import raycompile
    from raycompile.settings import check_enable_variable

    check_enable_variable()
    raycompile.enable()


def _after_enabling(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def enabling(*args: object, **kwargs: object) -> object:
        _enable()
        return function(*args, **kwargs)

    return enabling


class _CompilerFinder:
    """AOTInductor and other direct callers reach ``compile_fx`` without ``torch.compile``."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _COMPILER:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_and_wrap(module: ModuleType) -> None:
            run(module)
            vars(module)["compile_fx"] = _after_enabling(module.compile_fx)

        spec.loader.exec_module = run_and_wrap
        return spec  # type: ignore[no-any-return]
