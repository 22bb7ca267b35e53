"""Hooks that tune pointwise and reduction kernels ahead of their first launch.

Where made-up inputs will do, a kernel is searched on a tuning actor from the moment that codegen emits it,
beside all the others.
"""

import itertools
import json
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.dependencies import MemoryDep
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from raycompile.inductor import bench, scope, search, triton_builds, triton_hooks, untrusted
from raycompile.inductor.decision import Decision
from raycompile.inductor.futures import HurriedFuture, KernelFuture, tuning
from raycompile.inductor.hook import Hook
from raycompile.inductor.scope import holding
from raycompile.inductor.session import Session
from raycompile.jobs.protocol import Priority
from raycompile.workers.timing import settle

log = logging.getLogger(__name__)

_MOST_GUESSES = 24


class _Searched(HurriedFuture):
    """A kernel that is loaded with its winner alone. If the search gives none, it is loaded as any other."""

    what = "tuning"

    def __init__(self, session: Session, kernel: Any, decision: Decision, is_final: bool) -> None:
        super().__init__()
        self._session, self._kernel, self._decision = session, kernel, decision
        self._loading: KernelFuture | None = None
        self._is_final, self._is_awaited = is_final, False
        self._started_at = time.monotonic_ns()
        self._save: Callable[[], None] | None = None
        _ = kernel.fn.cache_key  # Parses the source, on this thread.
        decision.add_done_callback(self._on_decided)

    def hurry(self) -> None:
        self._is_awaited = True
        (self._loading or self._decision).hurry()

    def result(self, timeout: float | None = None) -> Any:
        answer = super().result(timeout)
        if self._save is not None:
            self._save()  # On the compiling thread, where Inductor gathers its cache artifacts.
        return answer

    def _on_decided(self, decision: Future[Any]) -> None:
        kernel = self._kernel
        descends = search.descends(kernel)
        try:
            found = Future.result(decision)
            if found is None:
                search.shun(kernel, self._decision.unsafe)
            else:
                winner = _adopt(kernel, found, self._is_final)
                if not self._decision.is_trusted:
                    untrusted.note_kernel(kernel)
                if self._is_final and kernel.save_cache_hook:
                    took_ns = time.monotonic_ns() - self._started_at
                    self._save = partial(kernel.save_cache_hook, winner, took_ns, descends)
            self._loading = triton_hooks.submit_kernel(self._session, kernel)
        except BaseException as error:
            self.set_exception(error)
            return
        if self._is_awaited:
            self._loading.hurry()
        self._loading.add_done_callback(self._on_built)

    def _on_built(self, loading: Future[Any]) -> None:
        if error := loading.exception():
            self.set_exception(error)
        else:
            self.set_result(Future.result(loading))


def _adopt(kernel: Any, found: Mapping[str, Any], is_final: bool) -> Any:
    """A winner that is not final is one more config for the search at the first launch.

    That search then tends to start where this one ended, among configs that are all built.
    """
    search.shun(kernel, set(found["unsafe"]))
    winner = search.revive(found["winner"], kernel.configs[0])
    if is_final:
        settle(kernel, winner)
        search.note_winner(kernel, winner)
    else:
        kernel.configs = list({search.describe(it): it for it in (*kernel.configs, winner)}.values())
    return winner


def _dependence_on_data(generator: Any) -> str:
    """``none``, ``reads`` if only the addresses that it reads depend on data, or else ``more``."""
    if type(generator) is not TritonKernel or any(map(free_unbacked_symbols, generator.numels.values())):
        return "more"

    def depends(accesses: Any) -> bool:
        exact = [access for access in accesses if isinstance(access, MemoryDep)]
        return any(access.is_indirect() or free_unbacked_symbols(access.index) for access in exact)

    nodes = list(generator.features.scheduler_nodes())
    if any(depends(node.read_writes.writes) for node in nodes):
        return "more"
    return "reads" if any(depends(node.read_writes.reads) for node in nodes) else "none"


def _may_search(session: Session, kernel: Any) -> bool:
    return (
        session.is_tuning_widely and triton_builds.can_send(session, kernel) and search.is_searchable(kernel)
    )


def _is_worth_it(kernel: Any, dependence: str) -> bool:
    return dependence == "none" or (dependence == "reads" and search.descends(kernel))


def _keys(kernel: Any) -> tuple[str, str]:
    """Those of its search, and of its dependence on data, which is stored only if it has any."""
    key = search.key(bench.scope_of_results(kernel.device_props.index), kernel)
    return key, f"{key} depends on data"


def _define_kernel(
    original: Callable[..., Any], backend: Any, src_code: str, node_schedule: Any, kernel: Any
) -> Any:
    """Codegen sends the kernel out within this call, while it still knows the kernel's inputs."""

    def inputs() -> str:
        return f"\n{kernel.imports_for_benchmark_kernel()}{kernel.codegen_kernel_benchmark(0).getvalue()}"

    def submit(session: Session, loaded: Any) -> HurriedFuture:
        try:
            if _may_search(session, loaded):
                if (dependence := _dependence_on_data(kernel)) != "none":
                    session.keep("tuning", _keys(loaded)[1], dependence.encode())
                if _is_worth_it(loaded, dependence) and (decision := search.start(session, loaded, inputs)):
                    return _Searched(session, loaded, decision, is_final=dependence == "none")
                return _submit_with_guesses(session, loaded)
        except Exception:  # It is then tuned at its first launch.
            log.debug("cannot tune a kernel ahead", exc_info=True)
        return triton_hooks.submit_kernel(session, loaded)

    if scope.current() is None:
        return original(backend, src_code, node_schedule, kernel)
    with holding(triton_hooks.submitter, submit):
        return original(backend, src_code, node_schedule, kernel)


def _submit_with_guesses(session: Session, kernel: Any) -> KernelFuture:
    future = triton_hooks.submit_kernel(session, kernel)
    if search.descends(kernel):
        guesses = (other for config in kernel.configs for other in search.neighbours(kernel, config))
        with tuning():
            triton_builds.start_all(
                session, kernel, itertools.islice(guesses, _MOST_GUESSES), Priority.SPECULATIVE
            )
    return future


def _load_cached_graph(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A graph's entry holds the winners only of statically launched kernels. The rest come from source."""
    with holding(triton_hooks.submitter, _submit_as_before):
        return original(*args, **kwargs)


def _submit_as_before(session: Session, kernel: Any) -> KernelFuture:
    try:
        if _may_search(session, kernel) and (found := session.fetch("tuning", (keys := _keys(kernel))[0])):
            dependence = (session.fetch("tuning", keys[1]) or b"none").decode()
            if _is_worth_it(kernel, dependence):
                _adopt(kernel, json.loads(found), is_final=dependence == "none")
    except Exception:  # It is then tuned at its first launch.
        log.debug("cannot look for a kernel's winner", exc_info=True)
    return triton_hooks.submit_kernel(session, kernel)


HOOKS = [
    Hook(
        "torch._inductor.codegen.triton:TritonScheduling.define_kernel",
        ("self", "src_code", "node_schedule", "kernel"),
        _define_kernel,
    ),
    Hook("torch._inductor.output_code:CompiledFxGraph.after_deserialization", ("self",), _load_cached_graph),
]
