"""``RAYCOMPILE_ENABLE=1``. torch calls ``on_torch_import``, an entry point, at the end of its own import.

This is outside the package, so that it costs nothing when the variable is unset, and so that it still works
in a helper that runs another release of the package.

``enable()`` imports Inductor, which takes seconds and reads the environment. So it is put off until the
program compiles something.
"""

import contextlib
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
    from raycompile.frontend.warmup import head_start

    head_start.request()
    torch = sys.modules["torch"]
    for backend in (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper):
        backend.__init__ = _after_enabling(backend.__init__)
    sys.meta_path.insert(0, _AfterImport(_COMPILER, _wrap_compile_fx))
    if "triton" in sys.modules:
        _serve_triton(sys.modules["triton"])
    else:
        sys.meta_path.insert(0, _AfterImport("triton", _serve_triton))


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


def _wrap_compile_fx(module: ModuleType) -> None:
    """AOTInductor and other direct callers reach ``compile_fx`` without ``torch.compile``."""
    vars(module)["compile_fx"] = _after_enabling(module.compile_fx)


def _serve_triton(_triton: ModuleType) -> None:
    from raycompile.handwritten import hooks
    from raycompile.settings import check_enable_variable

    with contextlib.suppress(ValueError):  # A bad value is raised at the first compile, not by an import.
        check_enable_variable()
        hooks.set_enabled(True)


class _AfterImport:
    """Calls ``then`` with the module of that name, as its import ends."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_looking = name, then, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """Programs also call this only to see whether the module is installed."""
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_call(module: ModuleType) -> None:
            run(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then(module)

        spec.loader.exec_module = run_and_call
        return spec  # type: ignore[no-any-return]
