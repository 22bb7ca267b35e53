"""Times an autotuner's configs with its own ``_bench``, and so with its hooks, on the real arguments.

Triton's timer takes an eighth of a second for each. So each gets a short run of it first, and only those that
come close to the best get the full one.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

from raycompile.report.counters import counters

Times = list[float] | float
"""Triton's timer gives the median and the 20th and 80th percentiles. The user's may give one number."""

_SHORT_RUN_MS = {"warmup": 2, "rep": 8}
_CLOSE = 1.1
_MOST_FINALISTS = 3


def median(times: Times) -> float:
    return times[0] if isinstance(times, list) else times


def is_tritons_own(timer: Any) -> bool:
    return timer is None or getattr(timer, "__module__", "").startswith("triton.")


def time_all(
    tuner: Any, bench: Callable[[int], Any], positions: Iterable[int], count: int, may_drop: bool
) -> list[Times]:
    """Of ``count`` configs, those that are not among ``positions`` take infinitely long."""
    if not may_drop or tuner._do_bench is not None or count <= _MOST_FINALISTS:
        return _time_each(bench, positions, count)
    with mock.patch.object(tuner, "do_bench", functools.partial(tuner.do_bench, **_SHORT_RUN_MS)):
        times: list[Any] = _time_each(bench, positions, count)
    by_speed = sorted(range(count), key=times.__getitem__)
    close = [it for it in by_speed if times[it][1] <= _CLOSE * times[by_speed[0]][0] < math.inf]
    if len(finalists := close[:_MOST_FINALISTS]) < 2:
        return times
    final = {position: _plain(bench(position)) for position in finalists}
    # A short run may have had a cooler GPU, and must not beat a full one.
    floor = math.nextafter(min(map(median, final.values())), math.inf)
    return [final.get(position, [max(floor, ms) for ms in short]) for position, short in enumerate(times)]


def _time_each(bench: Callable[[int], Any], positions: Iterable[int], count: int) -> list[Times]:
    found = {position: _plain(bench(position)) for position in positions}
    counters.add("benchmarked_local", len(found))
    never: Times = [math.inf] * 3 if all(isinstance(it, list) for it in found.values()) else math.inf
    return [found.get(position, never) for position in range(count)]


def _plain(times: Any) -> Times:
    return [float(it) for it in times] if isinstance(times, list | tuple) else float(times)
