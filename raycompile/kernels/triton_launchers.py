"""A hook that takes the launcher modules of Inductor's kernels from the store."""

from collections.abc import Callable
from typing import Any

from raycompile.compilation import context
from raycompile.kernels import launcher_modules, triton_jobs
from raycompile.torch_api.hook import Hook


def _build(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    if (compilation := context.current()) is None:
        return original(*args, **kwargs)
    triton_jobs.choose_tools()
    return launcher_modules.fetch_or_build(compilation.store, original, *args, **kwargs)


HOOKS = [
    Hook("triton.runtime.build:_build", ("name", "src", "srcdir", "library_dirs", "include_dirs"), _build)
]
