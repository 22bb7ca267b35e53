"""The clients' counters and the queue's size, as Ray's metrics."""

import functools
from collections.abc import Mapping

from ray.util.metrics import Counter, Gauge, Metric

from raycompile.report.counters import FALLBACK, MISS, WHOLE

_BY_REASON = {FALLBACK: "fallbacks", WHOLE: "whole_graphs", MISS: "misses"}


@functools.cache
def _metric(kind: type[Metric], name: str, *tags: str) -> Metric:
    return kind(f"raycompile_{name}", f"raycompile: {name.replace('_', ' ')}", tags)


def count(increments: Mapping[str, int]) -> None:
    for name, amount in increments.items():
        kind, colon, reason = name.partition(":")
        if colon:
            _metric(Counter, _BY_REASON[kind + colon], "reason").inc(amount, {"reason": reason})
        else:
            _metric(Counter, name).inc(amount)


def gauge(**values: int) -> None:
    for name, value in values.items():
        _metric(Gauge, name).set(value)
