"""Hooks on Inductor's tuners, which tell candidates from kernels that the graph needs."""

import concurrent.futures
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor.autotune_process import TritonGPUBenchmarkRequest
from torch._inductor.codecache import PyCodeCache

from raycompile.errors import RaycompileError
from raycompile.inductor import scope
from raycompile.inductor.futures import KernelFuture, StopTuning, is_tuning, tuning, tuning_may_stop
from raycompile.inductor.hook import Hook
from raycompile.inductor.session import Session

log = logging.getLogger(__name__)


def _module_path(choice: Any) -> str | None:
    request = getattr(choice, "bmreq", None)
    return request.module_path if isinstance(request, TritonGPUBenchmarkRequest) else None


def _start_candidate(session: Session, request: Any) -> None:
    from raycompile.inductor import triton_hooks

    future: concurrent.futures.Future[Any]
    try:
        module = PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
        with tuning():
            future = triton_hooks.submit_kernel(session, getattr(module, request.kernel_name))
    except Exception as error:
        future = concurrent.futures.Future()
        future.set_exception(error)
    session.candidates[request.module_path] = future


def _make_precompile_fn(
    original: Callable[..., Any],
    cache: Any,
    choices: Sequence[Any],
    name: str,
    inputs_key: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Lowering names the candidates of one decision here.

    We start the Triton ones ourselves. Stock starts none on Python 3.11.0 to 3.11.8, loads each module a
    second time, and fails a candidate for time spent in a queue.
    """
    session = scope.current()
    if session is None or session.is_serial:
        return original(cache, choices, name, inputs_key, *args, **kwargs)
    paths = {choice: path for choice in choices if (path := _module_path(choice))}
    is_new = any(path not in session.candidates for path in paths.values())
    if is_new and len(cache.lookup(choices, name, inputs_key, benchmark=None)) < len(choices):
        for choice, path in paths.items():
            if path not in session.candidates:
                _start_candidate(session, choice.bmreq)
    return original(
        cache, [choice for choice in choices if choice not in paths], name, inputs_key, *args, **kwargs
    )


def _do_autotuning(
    original: Callable[..., Any],
    cache: Any,
    name: str,
    input_nodes: Any,
    layout: Any,
    input_gen_fns: Any,
    inputs_key: str,
    choices: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stock waits here for the candidates that it started, and then times those not marked as failed."""
    if (session := scope.current()) is not None:
        _await_candidates(session, choices)
    with tuning():
        return original(cache, name, input_nodes, layout, input_gen_fns, inputs_key, choices, *args, **kwargs)


def _await_candidates(session: Session, choices: Sequence[Any]) -> None:
    started = [
        (choice, future)
        for choice in choices
        if (future := session.candidates.get(_module_path(choice) or ""))
    ]
    for _, future in started:
        if isinstance(future, KernelFuture):
            future.hurry()
    for future in concurrent.futures.as_completed({future for _, future in started}):
        if isinstance(error := future.exception(), StopTuning):
            raise error
    for choice, future in started:
        if error := future.exception():
            choice.mark_failed()
            if not isinstance(error, RaycompileError):  # Those have had their warning.
                log.warning(
                    "raycompile: skipping the tuning candidate %s, which does not build: %s", choice, error
                )


def _as_candidates(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The scheduler builds a fusion in order to time it, and does not fuse if that fails."""
    with tuning():
        return original(*args, **kwargs)


def _as_completed(original: Callable[..., Any], futures: Any, *args: Any, **kwargs: Any) -> Any:
    """The scheduler waits here for pending fusions, without calling ``result``."""
    for future in futures:
        if isinstance(future, KernelFuture):
            future.hurry()
    return original(futures, *args, **kwargs)


def _coordinate_descent(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This runs at a kernel's first launch, outside the compile of any graph."""
    with tuning_may_stop(), tuning():
        return original(*args, **kwargs)


def _thread_pool(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """C++ candidates are built on these threads, which do not inherit our scope."""
    if (session := scope.current()) is None or session.is_serial:
        return original(*args, **kwargs)
    return original(session.settings.max_workers, initializer=_enter_tuning, initargs=(session,))


def _enter_tuning(session: Session) -> None:
    scope.enter_for_good(session)
    is_tuning.set(True)


_SELECTOR = "torch._inductor.select_algorithm:"
_DECISION = ("self", "name", "input_nodes", "layout", "input_gen_fns", "inputs_key", "choices")

HOOKS = [
    Hook(
        _SELECTOR + "AlgorithmSelectorCache.make_precompile_fn",
        ("self", "choices", "name", "inputs_key"),
        _make_precompile_fn,
    ),
    Hook(_SELECTOR + "AlgorithmSelectorCache.do_autotuning", _DECISION, _do_autotuning),
    Hook(_SELECTOR + "ThreadPoolExecutor", ("max_workers",), _thread_pool),
    Hook("torch._inductor.scheduler:Scheduler.compile_kernel", ("self",), _as_candidates),
    Hook("torch._inductor.scheduler:as_completed", ("fs",), _as_completed),
    Hook(
        "torch._inductor.runtime.triton_heuristics:CachingAutotuner._coordinate_descent_tuning",
        ("self",),
        _coordinate_descent,
    ),
]
