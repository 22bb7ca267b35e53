"""Finds stretches that repeat back to back in a list of numbers.

It knows nothing of modules, so it finds the layers of a module list, of named attributes and of a plain loop
alike.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_WINDOWS = (1, 4, 16)
_MOST_PERIODS = 24


class Run(NamedTuple):
    """From ``start + period`` up to ``end``, each item equals the one a period before it."""

    start: int
    end: int
    period: int

    @property
    def saving(self) -> int:
        """How many items are in whole periods after the first."""
        return ((self.end - self.start) // self.period - 1) * self.period


def longest_run(tokens: Sequence[int], start: int, end: int, shortest_period: int) -> Run | None:
    """The run of two periods or more that saves the most, within these bounds."""
    part = tokens[start:end]
    best = None
    for period in sorted(_likely_periods(part, shortest_period)):
        position = 0
        for is_equal, items in itertools.groupby(map(int.__eq__, part, part[period:])):
            length = len(list(items))
            run = Run(start + position, start + position + length + period, period)
            if is_equal and run.saving > (best.saving if best else 0):
                best = run
            position += length
    return best


def _likely_periods(tokens: Sequence[int], shortest: int) -> set[int]:
    """Nearly every layer has a few steps in a row that it has only once. They come again a period later."""
    periods = set()
    for window in _WINDOWS:
        seen_at: dict[tuple[int, ...], int] = {}
        distances: Counter[int] = Counter()
        for position, items in enumerate(zip(*(tokens[shift:] for shift in range(window)), strict=False)):
            if items in seen_at:
                distance = position - seen_at[items]
                distances[distance * -(-shortest // distance)] += 1
            seen_at[items] = position
        periods.update(sorted(distances, key=lambda it: -it * distances[it])[:_MOST_PERIODS])
    return periods
