"""A hook that puts the store behind Triton's builds of its launcher modules."""

import functools
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

from triton import knobs

from raycompile.compilation import context
from raycompile.kernels import triton_jobs
from raycompile.system import digests
from raycompile.torch_api.hook import Hook

_COMPILERS = {"CC": "gcc", "CXX": "g++"}


def _build_stub(
    original: Callable[..., str],
    name: str,
    src: str,
    srcdir: str,
    library_dirs: list[str],
    include_dirs: list[str],
    *args: object,
    **kwargs: object,
) -> str:
    """Triton builds small Python modules in this process, to launch some kernels."""
    build = functools.partial(original, name, src, srcdir, library_dirs, include_dirs, *args, **kwargs)
    if (compilation := context.current()) is None or knobs.build.impl is not None:
        return build()
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    compilers = [shutil.which(os.environ.get(name) or usual) for name, usual in _COMPILERS.items()]
    host = suffix, platform.libc_ver(), [path and digests.of_file(path) for path in compilers]
    key = triton_jobs.toolchain().key(name, Path(src).read_bytes(), args, kwargs, host)
    if (stored := compilation.store.fetch("kernels", key)) is not None:
        (path := Path(srcdir, name + suffix)).write_bytes(stored)
        return str(path)
    compilation.store.put("kernels", key, Path(built := build()).read_bytes())
    return built


HOOKS = [
    Hook(
        "triton.runtime.build:_build", ("name", "src", "srcdir", "library_dirs", "include_dirs"), _build_stub
    ),
]
