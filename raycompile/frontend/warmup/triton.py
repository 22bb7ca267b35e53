"""The fixed costs of Triton's first use, which a graph from the store would pay too."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from triton.runtime import cache, driver

from raycompile.torch_api.hook import Hook

_threads: list[threading.Thread] = []


def _in_a_thread(work: Callable[[], object]) -> None:
    def quietly() -> None:
        with contextlib.suppress(Exception):  # Inductor repeats this step, and raises the error itself.
            work()

    (thread := threading.Thread(target=quietly, name="raycompile-triton", daemon=True)).start()
    _threads.append(thread)


@functools.cache
def start_hashing() -> None:
    """Triton's library has hundreds of megabytes, and is in the key of every graph, even one for the CPU."""
    _in_a_thread(cache.triton_key)


@functools.cache
def start_for_gpu() -> None:
    """Build Triton's module for the driver. Also ask the C++ compiler for its build, which is in our keys."""
    from raycompile.kernels import cpu_isa

    _in_a_thread(lambda: driver.active)
    _in_a_thread(cpu_isa.identity)


def _describe_system(original: Callable[[], Any]) -> Any:
    """This is Inductor's first use of what the threads prepare, so it waits for them."""
    for thread in _threads:
        thread.join()
    return original()


HOOKS = [Hook("torch._inductor.codecache:CacheBase.get_system", (), _describe_system)]
