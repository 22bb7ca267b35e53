"""The fixed costs of a first GPU compile, which a graph from the store would pay too."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from triton.runtime import cache, driver

from raycompile.kernels import cpu_isa
from raycompile.torch_api.hook import Hook


def _quietly(work: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):  # Inductor repeats this step, and raises the error itself.
        work()


@functools.cache
def start() -> list[threading.Thread]:
    """Hash Triton's library, which is hundreds of megabytes, and build its module for the GPU's driver.

    Also ask the C++ compiler for its build, which is in the key of every stored graph.
    """
    threads = [
        threading.Thread(target=_quietly, args=[work], name="raycompile-triton", daemon=True)
        for work in (cache.triton_key, lambda: driver.active, cpu_isa.identity)
    ]
    for thread in threads:
        thread.start()
    return threads


def _describe_system(original: Callable[[], Any]) -> Any:
    """This is Inductor's first use of what ``start`` prepares, so it waits for those threads."""
    for thread in start() if start.cache_info().currsize else ():
        thread.join()
    return original()


HOOKS = [Hook("torch._inductor.codecache:CacheBase.get_system", (), _describe_system)]
