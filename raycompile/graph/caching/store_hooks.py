"""Hooks that put the store behind Inductor's and AOTAutograd's caches of whole graphs.

An entry goes into the local cache folder, and Inductor's own guards decide whether it is used. So its
switches hold, and a remote cache of the user's own is left as it is.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from raycompile.compilation import context, untrusted_timings
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.store_client import StoreClient
from raycompile.graph.caching import keys, misses
from raycompile.graph.caching.fingerprint import NoKeyError
from raycompile.report import graph_rows
from raycompile.report.counters import counters
from raycompile.store.notes import GraphNote
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import runs_collectives

log = logging.getLogger(__name__)

_MOST_MISSES = 1000

TRACING_S = "raycompile_tracing_s"
"""An attribute of AOTAutograd's entry. Its own times include Inductor's."""


class _Miss(NamedTuple):
    store: StoreClient
    name: str

    untrusted_uses: int
    """The count when the graph's compile began."""

    description: misses.Description | None
    note: GraphNote


# The backward graph's entries are saved long after they were looked for, and outside any compilation.
_missed: dict[str, _Miss] = {}


def _find(
    original: Callable[..., Any],
    cls: Any,
    key: str,
    local: bool,
    remote_cache: Any,
    *args: object,
    **kwargs: object,
) -> Any:
    """Inductor's look-up in its own caches. It returns a tuple whose first item is the entry, or None."""
    found = original(cls, key, local, remote_cache, *args, **kwargs)
    compilation = context.current()
    if found[0] is not None or not local or compilation is None or compilation.store.spec is None:
        return found
    earlier = _missed.pop(key, None)
    is_repeat = earlier is not None and earlier.store is compilation.store  # No actor took it.
    is_inductors = cls.__name__ == "FxGraphCache"
    try:
        if runs_collectives():
            raise NoKeyError("graph_runs_collectives", "an option runs collectives while compiling")
        if not is_inductors and not keys.is_latest(key):
            raise NoKeyError("graph_key_unknown", "a patch has changed AOTAutograd's key")
        name = _name_in_store(compilation, keys.in_store(compilation, key))
        if (content := compilation.store.fetch("graphs", name)) is not None:
            cls._write_to_local_cache(key, content)
    except NoKeyError as error:
        log.debug("not looking for %s in the store: %s", key, error)
        counters.add_reason(error.reason)
        if is_inductors and not misses.known():  # Without AOTAutograd's entry, these may still hit.
            misses.note([error.reason])
        return found
    except Exception:
        log.debug("cannot look for a graph in the store", exc_info=True)
        counters.add_reason("graph_key_unknown")
        return found
    if content is not None and (hit := original(cls, key, local, None, *args, **kwargs))[0] is not None:
        counters.add("graph_cache_hits")
        counters.add_avoided(cost_s(hit[0]), is_graph=True)
        graph_rows.note_source(graph_rows.STORE)
        return hit
    description = None
    with ignoring_failure():
        # A graph's miss is counted once. A key that is not the latest comes from AOTAutograd's entry.
        if keys.is_latest(key) and not (is_inductors and misses.known()):
            description = misses.describe(compilation)
            misses.note(
                misses.explain(compilation, name, description, has_other_guards=content is not None),
                is_repeat,
            )
    _note_miss(compilation, key, name, description)
    return found


def cost_s(entry: Any) -> float:
    """What it took to make one of Inductor's entries, or to trace a graph for one of AOTAutograd's."""
    return (getattr(entry, "_time_taken_ns", None) or 0) / 1e9 + getattr(entry, TRACING_S, 0.0)


def _name_in_store(compilation: Compilation, whole_key: object) -> str:
    return repr((compilation.settings.namespace_or_user, whole_key))


def _note_miss(
    compilation: Compilation, key: str, name: str, description: misses.Description | None = None
) -> None:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_initialized() else ""
    note = GraphNote(
        compilation.function, compilation.settings.namespace_or_user, str(torch.__version__), gpu
    )
    _missed[key] = _Miss(compilation.store, name, untrusted_timings.uses(), description, note)
    if len(_missed) > _MOST_MISSES:
        del _missed[next(iter(_missed))]


def expect(compilation: Compilation, key: str) -> None:
    """An actor's entry is about to be saved, and is to go into the store too. No added code has made it."""
    with ignoring_failure():
        _note_miss(compilation, key, _name_in_store(compilation, keys.with_machine(key)))


@contextlib.contextmanager
def ignoring_failure() -> Iterator[None]:
    """As in torch, a graph that cannot be saved is still used."""
    try:
        yield
    except Exception:
        log.debug("cannot save a graph", exc_info=True)


def _write(original: Callable[..., None], key: str, content: bytes) -> None:
    """An entry holds one set of guards, so the latest replaces any other."""
    if key in keys.unsaved:
        keys.unsaved -= Counter([key])  # A further write comes from a loaded artifact, which names this key.
        return
    if (miss := _missed.pop(key, None)) is not None:
        if untrusted_timings.uses() == miss.untrusted_uses:
            miss.store.put("graphs", miss.name, content, replace=True)
            miss.store.put("notes", miss.name, miss.note.encode())
            if miss.description is not None:
                with ignoring_failure():
                    miss.description.save(miss.store)
        else:
            counters.add_reason("graph_has_untrusted_timing")
    original(key, content)


def drop_environment(original: Callable[[Any], None], entry: Any) -> None:
    """An entry holds a script to repeat its compile, with every variable named like TORCH or DYNAMO."""
    original(entry)
    entry.runnable_graph_str = ""


def _prepare_entry(original: Callable[[Any], None], entry: Any) -> None:
    original(entry) if context.current() is None else drop_environment(original, entry)


_CODECACHE = "torch._inductor.codecache:"
_AUTOGRAD = "torch._functorch._aot_autograd.autograd_cache:"

HOOKS = [
    Hook("torch._inductor.output_code:CompiledFxGraph.prepare_for_serialization", ("self",), _prepare_entry),
    Hook(_CODECACHE + "GuardedCache.find_guarded_entry", ("cls", "key", "local", "remote_cache"), _find),
    Hook(_CODECACHE + "FxGraphCache._write_to_local_cache", ("key", "content"), _write),
    Hook(_AUTOGRAD + "AOTAutogradCache._write_to_local_cache", ("key", "content"), _write),
]
