"""Keeps Dynamo's record of which sizes vary in the store, under torch's id for the job.

Dynamo first compiles for the sizes that it sees, and makes them dynamic once they change. With the record, a
job that resumes on another batch goes straight to the dynamic graph, which the store has.
"""

import contextlib
import dataclasses
import logging
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch
from torch._dynamo import pgo

from raycompile.compilation.compilation import Compilation
from raycompile.compilation.context import bound
from raycompile.settings import Settings
from raycompile.torch_api.hook import Hook

log = logging.getLogger(__name__)

_is_ours: ContextVar[bool] = ContextVar("raycompile_keeps_sizes", default=False)

_stored: dict[str, tuple[object, bytes]] = {}
"""By key: Dynamo's record, which ``torch.compiler.reset()`` replaces, and what the store last had of it."""


@contextlib.contextmanager
def kept_in_store(settings: Settings) -> Iterator[None]:
    """Around Dynamo's compile of a frame. torch's key has the job's id and the rank."""
    store, record = Compilation(settings).store, pgo.get_code_state()
    key = repr(("dynamic sizes", settings.namespace_or_user, torch.__version__, pgo.get_cache_key()))
    if key not in _stored or _stored[key][0] is not record:
        _stored[key] = record, store.fetch("graphs", key) or b""
        _merge(record, _stored[key][1])
    with bound(_is_ours, True):
        yield
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):  # torch has warned of it.
        if _sizes_in(pickled := pickle.dumps(record)) != _sizes_in(_stored[key][1]):
            store.put("graphs", key, pickled, replace=True)
            _stored[key] = record, pickled


def _sizes_in(pickled: bytes) -> dict[tuple[object, str], Any]:
    """By the frame, and the name of an input."""
    try:
        frames = pickle.loads(pickled) if pickled else {}
        return {(frame, name): it for frame in frames for name, it in frames[frame].automatic_dynamic.items()}
    except Exception:  # Without the record, Dynamo only finds out again.
        log.debug("cannot read the stored record of dynamic sizes", exc_info=True)
        return {}


def _merge(record: Any, pickled: bytes) -> None:
    for (frame, name), sizes in _sizes_in(pickled).items():
        record[frame].automatic_dynamic[name] |= sizes


def _name_frame(original: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
    """From torch 2.14 on, a frame's id has a hash of its closure's functions, which differs by process."""
    frame = original(code, *args, **kwargs)
    if not _is_ours.get() or getattr(frame, "closure_hash", None) is None:
        return frame
    functions = map(pgo._get_cell_hash_content, (*args, *kwargs.values())[0])
    names = [
        it and (it.co_name, it.co_firstlineno, pgo._hash_containing_file(it.co_filename)) for it in functions
    ]
    return dataclasses.replace(frame, closure_hash=zlib.crc32(repr(names).encode()))


HOOKS = [Hook("torch._dynamo.pgo:CodeId.make", ("code",), _name_frame)]
