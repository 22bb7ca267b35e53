"""The fixed costs of a first GPU compile, which a graph from the store would pay too."""

import contextlib
import functools
import os
import platform
import shutil
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime import cache, driver

from raycompile.inductor import scope, triton_jobs
from raycompile.inductor.hook import Hook
from raycompile.jobs import digests

_COMPILERS = {"CC": "gcc", "CXX": "g++"}


def _quietly(work: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # Inductor meets it again.
        work()


@functools.cache
def start() -> list[threading.Thread]:
    """Hash Triton's library, which is hundreds of megabytes, and build its module for the GPU's driver."""
    threads = [
        threading.Thread(target=_quietly, args=[work], name="raycompile-triton", daemon=True)
        for work in (cache.triton_key, lambda: driver.active)
    ]
    for thread in threads:
        thread.start()
    return threads


def _describe_system(original: Callable[[], Any]) -> Any:
    """This is the first to need either."""
    for thread in start() if start.cache_info().currsize else ():
        thread.join()
    return original()


def _build_stub(
    original: Callable[..., str],
    name: str,
    src: str,
    srcdir: str,
    library_dirs: list[str],
    include_dirs: list[str],
    *args: Any,
    **kwargs: Any,
) -> str:
    """Triton builds small Python modules in this process, to launch some kernels."""
    build = functools.partial(original, name, src, srcdir, library_dirs, include_dirs, *args, **kwargs)
    if (session := scope.current()) is None or knobs.build.impl is not None:
        return build()
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    compilers = [shutil.which(os.environ.get(name) or usual) for name, usual in _COMPILERS.items()]
    host = suffix, platform.libc_ver(), [path and digests.of_file(path) for path in compilers]
    key = triton_jobs.toolchain().key(name, Path(src).read_bytes(), args, kwargs, host)
    if (stored := session.fetch("kernels", key)) is not None:
        (path := Path(srcdir, name + suffix)).write_bytes(stored)
        return str(path)
    session.keep("kernels", key, Path(built := build()).read_bytes())
    return built


HOOKS = [
    Hook("torch._inductor.codecache:CacheBase.get_system", (), _describe_system),
    Hook(
        "triton.runtime.build:_build", ("name", "src", "srcdir", "library_dirs", "include_dirs"), _build_stub
    ),
]
