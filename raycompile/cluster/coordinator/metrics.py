"""The clients' counters and the queue's size, as Ray's metrics."""

import functools
from collections.abc import Mapping

from ray.util.metrics import Counter, Gauge, Metric

from raycompile.report.counters import FALLBACK, WHOLE


@functools.cache
def _metric(kind: type[Metric], name: str, *tags: str) -> Metric:
    return kind(f"raycompile_{name}", f"raycompile: {name.replace('_', ' ')}", tags)


def count(increments: Mapping[str, int]) -> None:
    for name, amount in increments.items():
        if name.startswith(FALLBACK):
            _metric(Counter, "fallbacks", "reason").inc(amount, {"reason": name.removeprefix(FALLBACK)})
        elif name.startswith(WHOLE):
            _metric(Counter, "whole_graphs", "reason").inc(amount, {"reason": name.removeprefix(WHOLE)})
        else:
            _metric(Counter, name).inc(amount)


def gauge(**values: int) -> None:
    for name, value in values.items():
        _metric(Gauge, name).set(value)
