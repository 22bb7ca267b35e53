"""Hooks that make Inductor act as if its pool of compile workers were running, without starting it."""

from collections.abc import Callable

from torch._inductor import config

from raycompile.compilation import context
from raycompile.torch_api.hook import Hook


def _compile_threads(original: Callable[[], int]) -> int:
    """With one thread Inductor builds in line, and resolves no futures."""
    if (compilation := context.current()) is None:
        return original()
    return 1 if compilation.is_serial else max(2, original())


def _use_process_pool(original: Callable[[type], bool], cls: type) -> bool:
    """Codegen sends kernels out early only if this is true. Stock's answer would start its pool."""
    if (compilation := context.current()) is None:
        return original(cls)
    return not compilation.is_serial and not config.triton.proton_profiling


def _start_pool(original: Callable[[type], None], cls: type) -> None:
    """Stock's pool is left to start at its first job, which few compiles have for it."""
    if context.current() is None:
        original(cls)


_ASYNC = "torch._inductor.async_compile:"

HOOKS = [
    Hook(_ASYNC + "get_compile_threads", (), _compile_threads),
    Hook(_ASYNC + "AsyncCompile.use_process_pool", ("cls",), _use_process_pool),
    Hook(_ASYNC + "AsyncCompile.warm_pool", ("cls",), _start_pool),
    Hook(_ASYNC + "AsyncCompile.wakeup", ("cls",), _start_pool),
]
