"""One row for each graph of Dynamo's: its time, where its code came from, and why not from elsewhere."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypedDict

from raycompile.report import reasons
from raycompile.report.counters import FALLBACK, MISS, WHOLE, counters
from raycompile.report.write_recording import recorder

STORE, ACTORS, HERE, BACKGROUND = "the store", "graph actors", "this process", "the background"
_LOCAL_CACHE = "the local cache"
_MOST_ROWS = 1000


class Row(TypedDict):
    name: str
    seconds: float
    source: str
    why: list[str]
    """Sentences."""


@dataclass
class _OpenRow:
    counts_before: dict[str, int]
    sources: set[str] = field(default_factory=set)
    details: dict[str, str] = field(default_factory=dict)


_open: ContextVar[_OpenRow | None] = ContextVar("raycompile_graph_row", default=None)

rows: deque[Row] = deque(maxlen=_MOST_ROWS)
os.register_at_fork(after_in_child=rows.clear)


@contextlib.contextmanager
def row(name: str) -> Iterator[None]:
    """A graph within another, such as one of DDP's parts, adds to the outer one's row."""
    if _open.get() is not None:
        yield
        return
    began, token = time.monotonic(), _open.set(opened := _OpenRow(counters.totals()))
    try:
        yield
        source = " and ".join(it for it in (STORE, ACTORS, HERE, BACKGROUND) if it in opened.sources)
        is_compiled = bool(opened.sources - {STORE})
        why = [sentence(it) for it in reasons_so_far() if is_compiled and reasons.is_about_graphs(it)]
        rows.append(Row(name=name, seconds=time.monotonic() - began, source=source or _LOCAL_CACHE, why=why))
        recorder.add("graph", **rows[-1])
    finally:
        _open.reset(token)


def note_source(source: str) -> None:
    if (opened := _open.get()) is not None:
        opened.sources.add(source)


def explain(miss: str, sentence: str) -> None:
    """For this graph, the sentence takes the place of the general one for that reason."""
    if (opened := _open.get()) is not None:
        opened.details.setdefault(MISS + miss, sentence)


def sentence(reason: str) -> str:
    """``reason`` has its prefix."""
    opened = _open.get()
    return (opened and opened.details.get(reason)) or reasons.sentence(reason)


def reasons_so_far() -> list[str]:
    """With their prefixes: why this graph was not found, not cut, and not sent."""
    before = opened.counts_before if (opened := _open.get()) else {}
    new = [name for name, count in counters.totals().items() if count > before.get(name, 0)]
    return [name for prefix in (MISS, WHOLE, FALLBACK) for name in new if name.startswith(prefix)]
