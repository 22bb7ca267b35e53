"""Hooks that put the store behind Inductor's and AOTAutograd's caches of whole graphs.

An entry goes into the local cache folder, and Inductor's own guards decide whether it is used. So its
switches hold, and a remote cache of the user's own is left as it is.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._inductor import config

from raycompile.inductor import cpu, scope
from raycompile.inductor.hook import Hook
from raycompile.inductor.session import Session
from raycompile.report.counters import counters
from raycompile.workers import conditions

log = logging.getLogger(__name__)

_MOST_MISSES = 1000

# The backward graph's entries are saved long after they were looked for, and outside any scope.
_missed: dict[str, tuple[Session, str]] = {}


def runs_collectives() -> bool:
    """A rank that hit would leave the others waiting in them."""
    return bool(
        config.reorder_for_compute_comm_overlap
        or config.distributed_max_autotune_gemm
        or config.aten_distributed_optimizations.enable_overlap_scheduling
        or getattr(config.aten_distributed_optimizations, "spmd_check", False)
        or functorch_config._sync_decision_cross_ranks
    )


def _graph_key(session: Session, key: str) -> str:
    """Adds what Inductor's own key lacks, in one version or another."""
    process = torch.get_num_threads(), torch.get_default_dtype(), conditions.flags()
    return repr((session.settings.namespace_or_user, key, cpu.identity(), process))


def _find(
    original: Callable[..., Any],
    cls: Any,
    key: str,
    local: bool,
    remote_cache: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Returns the entry, or None, and then details."""
    found = original(cls, key, local, remote_cache, *args, **kwargs)
    session = scope.current()
    if found[0] is not None or not local or session is None or session.store is None:
        return found
    if runs_collectives():
        counters.add_reason("graph_runs_collectives")
        return found
    _missed.pop(key, None)
    try:
        name = _graph_key(session, key)
        if (content := session.fetch("graphs", name)) is not None:
            cls._write_to_local_cache(key, content)
    except Exception:
        log.debug("cannot look for a graph in the store", exc_info=True)
        return found
    if content is not None and (hit := original(cls, key, local, None, *args, **kwargs))[0] is not None:
        counters.add("graph_cache_hits")
        return hit
    _missed[key] = Session(session.settings), name
    if len(_missed) > _MOST_MISSES:
        del _missed[next(iter(_missed))]
    return found


def _write(original: Callable[..., None], key: str, content: bytes) -> None:
    """An entry holds one set of guards, so the latest replaces any other."""
    if missed := _missed.pop(key, None):
        missed[0].keep("graphs", missed[1], content, replace=True)
    original(key, content)


_CODECACHE = "torch._inductor.codecache:"
_AUTOGRAD = "torch._functorch._aot_autograd.autograd_cache:"

HOOKS = [
    Hook(_CODECACHE + "GuardedCache.find_guarded_entry", ("cls", "key", "local", "remote_cache"), _find),
    Hook(_CODECACHE + "FxGraphCache._write_to_local_cache", ("key", "content"), _write),
    Hook(_AUTOGRAD + "AOTAutogradCache._write_to_local_cache", ("key", "content"), _write),
]
