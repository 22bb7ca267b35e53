"""Hooks that tune pointwise and reduction kernels ahead of their first launch.

Where made-up inputs will do, a kernel is searched on a tuning actor from the moment that codegen emits it,
beside all the others.
"""

import itertools
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from raycompile.compilation.compilation import Compilation
from raycompile.compilation.context import bound
from raycompile.compilation.futures import KernelFuture, PromotableFuture, building_candidates
from raycompile.jobs.protocol import Priority
from raycompile.kernels import triton_builds, triton_hooks
from raycompile.torch_api.autotuner import config_from_json, config_to_json, fix_config
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import tunes_widely
from raycompile.torch_api.types import TritonConfig
from raycompile.tuning import config_search, timing_checks, tuning_keys
from raycompile.tuning.config_search import SearchResult
from raycompile.tuning.decision import Decision

log = logging.getLogger(__name__)

_MOST_GUESSES = 24


class _SearchedKernel(PromotableFuture):
    """A kernel that is loaded with its winner alone. If the search gives none, it is loaded as any other."""

    what = "tuning"

    def __init__(
        self, compilation: Compilation, kernel: CachingAutotuner, decision: Decision, is_final: bool
    ) -> None:
        super().__init__()
        self._compilation, self._kernel, self._decision = compilation, kernel, decision
        self._loading: KernelFuture | None = None
        self._is_final, self._is_awaited = is_final, False
        self._started_at = time.monotonic_ns()
        self._save: Callable[[], None] | None = None
        _ = kernel.fn.cache_key  # Parses the source, on this thread.
        decision.add_done_callback(self._on_decided)

    def promote(self) -> None:
        self._is_awaited = True
        (self._loading or self._decision).promote()

    def result(self, timeout: float | None = None) -> Any:
        answer = super().result(timeout)
        if self._save is not None:
            self._save()  # On the compiling thread, where Inductor gathers its cache artifacts.
        return answer

    def _on_decided(self, decision: Future[Any]) -> None:
        kernel = self._kernel
        descends = config_search.descends(kernel)
        try:
            found = Future.result(decision)
            if found is None:
                config_search.drop_crashed_configs(kernel, self._decision.unsafe)
            else:
                winner = _adopt(kernel, found, self._is_final)
                if not self._decision.is_trusted:
                    timing_checks.note_kernel(kernel)
                if self._is_final and kernel.save_cache_hook:
                    took_ns = time.monotonic_ns() - self._started_at
                    self._save = partial(kernel.save_cache_hook, winner, took_ns, descends)
            self._loading = triton_hooks.submit_kernel(self._compilation, kernel)
        except BaseException as error:
            self.set_exception(error)
            return
        if self._is_awaited:
            self._loading.promote()
        self._loading.add_done_callback(self._on_built)

    def _on_built(self, loading: Future[Any]) -> None:
        if error := loading.exception():
            self.set_exception(error)
        else:
            self.set_result(Future.result(loading))


def _adopt(kernel: CachingAutotuner, found: SearchResult, is_final: bool) -> TritonConfig:
    """A winner that is not final is one more config for the search at the first launch.

    That search then tends to start where this one ended, among configs that are all built.
    """
    config_search.drop_crashed_configs(kernel, set(found["unsafe"]))
    winner = config_from_json(found["winner"], kernel.configs[0])
    if is_final:
        fix_config(kernel, winner)
        config_search.note_winner(kernel, winner)
    else:
        kernel.configs = list({config_to_json(it): it for it in (*kernel.configs, winner)}.values())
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


def _may_search(compilation: Compilation, kernel: CachingAutotuner) -> bool:
    return (
        tunes_widely() and triton_builds.can_send(compilation, kernel) and config_search.is_searchable(kernel)
    )


def _is_worth_it(kernel: CachingAutotuner, dependence: str) -> bool:
    return dependence == "none" or (dependence == "reads" and config_search.descends(kernel))


def _keys(kernel: CachingAutotuner) -> tuple[str, str]:
    """The store's keys for a kernel's winner, and for its dependence on data, if it has any."""
    key = tuning_keys.search_key(tuning_keys.timing_environment(kernel.device_props.index), kernel)
    return key, f"{key} depends on data"


class MadeUpInputs(NamedTuple):
    """What only codegen knows of a kernel's inputs."""

    dependence: str
    """On data, as ``_dependence_on_data`` gives it."""
    source: str
    """It defines ``get_args``, if the kernel can be timed on what that returns."""

    @classmethod
    def of(cls, generator: Any) -> "MadeUpInputs":
        if (dependence := _dependence_on_data(generator)) == "more":
            return cls(dependence, "")
        imports, code = generator.imports_for_benchmark_kernel(), generator.codegen_kernel_benchmark(0)
        return cls(dependence, f"\n{imports}{code.getvalue()}")


def searching(inputs: Callable[[], MadeUpInputs]) -> AbstractContextManager[None]:
    """Within the block, a kernel that is sent out is also searched, if it can be."""
    return bound(triton_hooks.submitter, lambda *args: _submit_and_search(inputs, *args))


def _submit_and_search(
    inputs: Callable[[], MadeUpInputs], compilation: Compilation, kernel: CachingAutotuner
) -> PromotableFuture:
    try:
        if _may_search(compilation, kernel):
            dependence, source = inputs()
            if dependence != "none":
                compilation.store.put("tuning", _keys(kernel)[1], dependence.encode())
            if _is_worth_it(kernel, dependence) and (
                decision := config_search.start(compilation, kernel, source)
            ):
                return _SearchedKernel(compilation, kernel, decision, is_final=dependence == "none")
            return _submit_with_guesses(compilation, kernel)
    except Exception:  # The kernel is then tuned at its first launch.
        log.debug("cannot tune a kernel ahead", exc_info=True)
    return triton_hooks.submit_kernel(compilation, kernel)


def _define_kernel(
    original: Callable[..., Any], backend: Any, src_code: str, node_schedule: Any, kernel: Any
) -> Any:
    """Codegen sends the kernel out within this call, while it still knows the kernel's inputs."""
    with searching(partial(MadeUpInputs.of, kernel)):
        return original(backend, src_code, node_schedule, kernel)


def _submit_with_guesses(compilation: Compilation, kernel: CachingAutotuner) -> KernelFuture:
    future = triton_hooks.submit_kernel(compilation, kernel)
    if config_search.descends(kernel):
        guesses = (other for config in kernel.configs for other in config_search.neighbours(kernel, config))
        with building_candidates():
            triton_builds.start_all(
                compilation, kernel, itertools.islice(guesses, _MOST_GUESSES), Priority.SPECULATIVE
            )
    return future


def _load_cached_graph(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """A graph's entry holds the winners only of statically launched kernels. The rest come from source."""
    with bound(triton_hooks.submitter, _submit_as_before):
        return original(*args, **kwargs)


def _submit_as_before(compilation: Compilation, kernel: CachingAutotuner) -> KernelFuture:
    try:
        if _may_search(compilation, kernel) and (
            found := compilation.store.fetch("tuning", (keys := _keys(kernel))[0])
        ):
            dependence = (compilation.store.fetch("tuning", keys[1]) or b"none").decode()
            if _is_worth_it(kernel, dependence):
                _adopt(kernel, json.loads(found), is_final=dependence == "none")
    except Exception:  # The kernel is then tuned at its first launch.
        log.debug("cannot look for a kernel's winner", exc_info=True)
    return triton_hooks.submit_kernel(compilation, kernel)


HOOKS = [
    Hook(
        "torch._inductor.codegen.triton:TritonScheduling.define_kernel",
        ("self", "src_code", "node_schedule", "kernel"),
        _define_kernel,
    ),
    Hook("torch._inductor.output_code:CompiledFxGraph.after_deserialization", ("self",), _load_cached_graph),
]
