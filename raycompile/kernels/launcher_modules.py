"""Puts the store behind Triton's builds of the small Python modules that launch kernels."""

import os
import platform
import shutil
import sysconfig
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

from triton import knobs

from raycompile.compilation.store_client import StoreClient
from raycompile.kernels import triton_calls
from raycompile.system import digests

_COMPILERS = {"CC": "gcc", "CXX": "g++"}

# Triton's function has two hooks: one for Inductor's kernels, and one for hand-written ones.
_has_missed: ContextVar[bool] = ContextVar("raycompile_launcher_has_missed", default=False)


def fetch_or_build(
    store: StoreClient,
    original: Callable[..., str],
    name: str,
    src: str,
    srcdir: str,
    library_dirs: list[str],
    include_dirs: list[str],
    *args: object,
    **kwargs: object,
) -> str:
    def build() -> str:
        token = _has_missed.set(True)
        try:
            return original(name, src, srcdir, library_dirs, include_dirs, *args, **kwargs)
        finally:
            _has_missed.reset(token)

    if _has_missed.get() or knobs.build.impl is not None:
        return build()
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    compilers = [shutil.which(os.environ.get(name) or usual) for name, usual in _COMPILERS.items()]
    host = suffix, platform.libc_ver(), [path and digests.of_file(path) for path in compilers]
    key = triton_calls.toolchain().key(name, Path(src).read_bytes(), args, kwargs, host)
    if (stored := store.fetch("kernels", key)) is not None:
        (path := Path(srcdir, name + suffix)).write_bytes(stored)
        return str(path)
    store.put("kernels", key, Path(built := build()).read_bytes())
    return built
