"""Hooks on the compile of a whole graph, and on the life of stock's pool."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._inductor import config
from torch.utils._triton import has_triton_package

from raycompile.errors import RaycompileError
from raycompile.inductor import cpu, scope
from raycompile.inductor.collector import collecting_less
from raycompile.inductor.futures import HurriedFuture, tuning_may_stop
from raycompile.inductor.hook import Hook
from raycompile.inductor.session import Session
from raycompile.report import activity

log = logging.getLogger(__name__)


def uses_gpu(inputs: Iterable[object]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs)


def warm(session: Session, is_for_gpu: bool) -> None:
    """Have the cluster get workers ready. This is only a hint, so it never raises."""
    if session.is_serial or (is_for_gpu and not has_triton_package()):
        return
    try:
        if is_for_gpu:
            from raycompile.inductor import bench, triton_jobs, triton_setup

            session.warm(triton_jobs.toolchain())
            triton_setup.start()
            if session.is_tuning_widely:
                bench.warm(session)
        else:
            cpu.warm(session)
    except Exception:
        log.debug("cannot describe this machine's toolchain", exc_info=True)


def _compile_graph(
    original: Callable[..., Any], gm: Any, example_inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Every graph, forward or backward, is lowered, tuned and loaded within this call."""
    if (outer := scope.current()) is None:
        return original(gm, example_inputs, *args, **kwargs)
    session = Session(outer.settings)
    session.may_lend, session.is_small = True, outer.is_small
    session.gemms_to_come, outer.gemms_to_come = outer.gemms_to_come, []
    kind = (
        "backward" if kwargs.get("is_backward") else "inference" if kwargs.get("is_inference") else "forward"
    )
    name = f"{kind} graph {torch._guards.CompileContext.current_compile_id() or ''}".strip()
    with (
        activity.compiling(name, session.settings),
        contextlib.closing(session),
        scope.entered(session),
        tuning_may_stop(),
        collecting_less(),
    ):
        return original(gm, example_inputs, *args, **kwargs)


def _generate(original: Callable[..., Any], gm: Any, example_inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """No cache has this graph."""
    if (session := scope.current()) is not None:
        warm(session, uses_gpu(example_inputs))
    return original(gm, example_inputs, *args, **kwargs)


def _compile_threads(original: Callable[[], int]) -> int:
    """With one thread Inductor builds in line, and resolves no futures."""
    if (session := scope.current()) is None:
        return original()
    return 1 if session.is_serial else max(2, original())


def _use_process_pool(original: Callable[[Any], bool], cls: Any) -> bool:
    """Codegen sends kernels out early only if this is true. Stock's answer would start its pool."""
    if (session := scope.current()) is None:
        return original(cls)
    return not session.is_serial and not config.triton.proton_profiling


def _start_pool(original: Callable[[Any], None], cls: Any) -> None:
    """Stock's pool is left to start at its first job, which few compiles have for it."""
    if scope.current() is None:
        original(cls)


def _wait(original: Callable[..., None], compiler: Any, names: dict[str, Any]) -> None:
    """The generated module waits here for all its kernels, one after another."""
    held = [value.future for value in list(names.values()) if type(value).__name__ == "LambdaFuture"]
    futures = [future for future in held if isinstance(future, HurriedFuture)]
    for future in futures:
        future.hurry()
    if (session := scope.current()) is not None:
        session.hurry_libraries()
    if session is not None and session.gemms_to_come:
        from raycompile.inductor import rehearsal

        rehearsal.use_the_wait(session, lambda: all(future.done() for future in futures))
    try:
        original(compiler, names)
    except RuntimeError as error:
        # Inductor swaps a BrokenProcessPool for a general message, and later drops the cause.
        if isinstance(error.__cause__, RaycompileError):
            raise error.__cause__ from None
        raise


_ASYNC = "torch._inductor.async_compile:"

HOOKS = [
    Hook("torch._inductor.compile_fx:_compile_fx_inner", ("gm", "example_inputs"), _compile_graph),
    Hook("torch._inductor.compile_fx:fx_codegen_and_compile", ("gm", "example_inputs"), _generate),
    Hook(_ASYNC + "get_compile_threads", (), _compile_threads),
    Hook(_ASYNC + "AsyncCompile.use_process_pool", ("cls",), _use_process_pool),
    Hook(_ASYNC + "AsyncCompile.warm_pool", ("cls",), _start_pool),
    Hook(_ASYNC + "AsyncCompile.wakeup", ("cls",), _start_pool),
    Hook(_ASYNC + "AsyncCompile.wait", ("self", "scope"), _wait),
]
