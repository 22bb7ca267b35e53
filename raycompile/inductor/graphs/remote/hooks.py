"""Hooks that take a graph away from AOTAutograd as it is about to trace, and bring the result back.

The result comes in as a hit in torch's caches, in a second call of ``compile_fx``. So Inductor's own code
checks its guards, has its kernels built and sets up CUDA graphs. It is then saved as any other entry.
"""

import base64
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCachePickler
from torch._inductor.codecache import FxGraphCache
from torch._inductor.triton_bundler import TritonBundler

from raycompile.inductor.compat.hook import Hook
from raycompile.inductor.core import context
from raycompile.inductor.graphs import cache
from raycompile.inductor.graphs.remote.gpu_index import Renumbering
from raycompile.inductor.graphs.remote.jobs import Miss, Result


@dataclass
class Call:
    """One call of ``compile_fx``."""

    on_miss: Callable[[Miss], None] | None
    """It may end the call with an exception. It is None once it has been called."""

    key: str = ""
    """AOTAutograd's key, from the call that missed. A pre-grad pass may have changed the graph since."""

    result: Result | None = None

    renumbering: Renumbering | None = None
    """From the GPU's index to the stand-in, if a job would use that."""

    digests: tuple[str, str] = ("", "")
    """torch's digest in AOTAutograd's key: with the real index, and with the stand-in."""


call: ContextVar[Call | None] = ContextVar("raycompile_call", default=None)


def _start_tracing(
    original: Callable[..., Any],
    stack: Any,
    flat_fn: Any,
    fake_flat_args: Any,
    flat_args_descs: Any,
    aot_config: Any,
    fake_mode: Any,
    *args: object,
    **kwargs: object,
) -> Any:
    if (current := call.get()) is not None and (on_miss := current.on_miss) is not None:
        current.on_miss = current.result = None
        key = aot_config.cache_info.cache_key.replace(*current.digests) if aot_config.cache_info else ""
        on_miss(Miss(fake_flat_args, aot_config, fake_mode, key, current.renumbering))
    return original(stack, flat_fn, fake_flat_args, flat_args_descs, aot_config, fake_mode, *args, **kwargs)


def _digest(original: Callable[..., str], pickler: Any, obj: object) -> str:
    """A job's key must be the same on every GPU, so AOTAutograd's is hashed again with the stand-in."""
    digest, current = original(pickler, obj), call.get()
    if (
        current
        and current.renumbering
        and isinstance(pickler, AOTAutogradCachePickler)
        and not current.digests[0]
    ):
        pickler.persistent_id = current.renumbering.replacement
        current.digests = digest, original(pickler, obj)
    return digest


def _delivered() -> Result | None:
    return None if (current := call.get()) is None else current.result


def _autograds_key(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    current = call.get()
    return (current.key, []) if current and current.result else original(*args, **kwargs)


def _find(
    original: Callable[..., Any],
    cls: Any,
    key: str,
    local: bool,
    remote_cache: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The entries are handed over as a remote cache would."""
    if (result := _delivered()) is not None:
        content = result.inductors_entries.get(key) if cls is FxGraphCache else result.autograds_entry
        if content is not None:
            local, remote_cache = False, SimpleNamespace(get=lambda _: {"data": base64.b64encode(content)})
    return original(cls, key, local, remote_cache, *args, **kwargs)


def _load_graph(original: Callable[..., Any], key: str, *args: object, **kwargs: object) -> Any:
    """Loading builds the graph's kernels. The saved entry gets their binaries, as one compiled here has."""
    result, compilation = _delivered(), context.current()
    if result is None or compilation is None or key not in result.inductors_entries:
        return original(key, *args, **kwargs)
    cache.expect(compilation, key)
    TritonBundler.begin_compile()
    try:
        found = original(key, *args, **kwargs)
        if found[0] is not None:
            entry = pickle.loads(result.inductors_entries[key])
            entry.set_triton_bundle(TritonBundler.collect()[0])
            with cache.ignoring_failure():
                FxGraphCache._write_to_local_cache(key, pickle.dumps(entry))
    finally:
        TritonBundler.end_compile()
    return found


_CODECACHE = "torch._inductor.codecache:"
_AOT_STATE = ("stack", "flat_fn", "fake_flat_args", "flat_args_descs", "aot_config", "fake_mode")

HOOKS = [
    Hook("torch._functorch.aot_autograd:create_aot_state", _AOT_STATE, _start_tracing),
    Hook("torch._functorch._aot_autograd.autograd_cache:autograd_cache_key", (), _autograds_key),
    Hook(_CODECACHE + "FxGraphCachePickler.get_hash", ("self", "obj"), _digest),
    Hook(_CODECACHE + "GuardedCache.find_guarded_entry", ("cls", "key", "local", "remote_cache"), _find),
    Hook(_CODECACHE + "FxGraphCache.load_with_key", ("key",), _load_graph),
]
