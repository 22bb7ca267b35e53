"""The clients' counters and the queue's size, as Ray's metrics."""

import functools
from collections.abc import Mapping
from typing import Any

from ray.util.metrics import Counter, Gauge

from raycompile.report.counters import FALLBACK


@functools.cache
def _metric(kind: Any, name: str, *tags: str) -> Any:
    return kind(f"raycompile_{name}", f"raycompile: {name.replace('_', ' ')}", tags)


def count(news: Mapping[str, int]) -> None:
    for name, more in news.items():
        if name.startswith(FALLBACK):
            _metric(Counter, "fallbacks", "reason").inc(more, {"reason": name.removeprefix(FALLBACK)})
        else:
            _metric(Counter, name).inc(more)


def gauge(**values: int) -> None:
    for name, value in values.items():
        _metric(Gauge, name).set(value)
