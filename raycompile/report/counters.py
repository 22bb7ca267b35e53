"""This process's counters, and the warnings that it gives only once."""

import heapq
import logging
import os
import threading
from collections import Counter
from dataclasses import dataclass, field

log = logging.getLogger("raycompile")

SLOWEST = 25

FALLBACK = "fallback:"
"""The prefix that marks a fallback reason among the names of counters."""

WHOLE = "whole:"
"""The same, for a reason why a graph was not cut into pieces."""

MISS = "miss:"
"""The same, for a reason why the store lacked a graph."""


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What was done for this process. A job is one Triton kernel in one config, or one C++ kernel."""

    compiled_remote: int = 0
    """Jobs that an actor built for this process."""

    compiled_local: int = 0
    """Jobs built on this machine instead. ``fallback_reasons`` says why."""

    cache_hits: int = 0
    """Jobs served by the cluster's store."""

    deduplicated: int = 0
    """Jobs that were joined to the same job of another process."""

    benchmarked_remote: int = 0
    """Tuning candidates timed by an actor."""

    benchmarked_local: int = 0
    """Tuning candidates timed in this process."""

    decisions_made: int = 0
    """Tuning decisions that were timed for this process, by an actor or in it."""

    decisions_joined: int = 0
    """Tuning decisions whose result was taken from another process, or from an earlier compile."""

    graph_cache_hits: int = 0
    """Graph entries served by the cluster's store. A training graph has three."""

    graphs_remote: int = 0
    """Graphs and pieces that a graph actor compiled for this process."""

    graphs_ahead: int = 0
    """Backward graphs whose code came from a graph actor, with their forward graph's."""

    pieces_compiled: int = 0
    """Distinct pieces of graphs that were compiled, or found in a cache."""

    pieces_reused: int = 0
    """Further uses of those pieces, which needed no compile."""

    eager_calls: int = 0
    """Calls of a graph that ran eagerly, with ``background`` on."""

    graph_ms_avoided: int = 0
    """An estimate: what graphs and pieces took when they were compiled, for each time that one was reused."""
    kernel_ms_avoided: int = 0
    """The same for kernels' builds, each on one core."""
    retries: int = 0
    """Times that a job was sent again, after its worker or the cluster failed."""

    timeouts: int = 0
    """Builds and timings stopped at their limit."""

    fallback_reasons: dict[str, int] = field(default_factory=dict)
    """How often each reason kept work off the cluster."""

    whole_reasons: dict[str, int] = field(default_factory=dict)
    """How often each reason kept a graph from being cut into pieces."""

    miss_reasons: dict[str, int] = field(default_factory=dict)
    """For graphs that the store lacked: how often each thing differed from the nearest stored graph."""

    slowest: tuple[tuple[str, float], ...] = ()
    """The 25 slowest builds, slowest first: the kernel's name, and seconds."""


class Counters:
    """The thread-safe counts behind ``stats()``."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()
        self._whole: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()
        self._slowest: list[tuple[float, str]] = []
        self._warned: set[str] = set()
        self._published: Counter[str] = Counter()

        self.workers = 0
        """How many workers the cluster last reported for this process."""

    def add(self, counter: str, count: int = 1) -> None:
        with self._lock:
            self._counts[counter] += count

    def add_avoided(self, seconds: float, is_graph: bool) -> None:
        self.add("graph_ms_avoided" if is_graph else "kernel_ms_avoided", round(1000 * seconds))

    def add_reason(self, reason: str) -> None:
        with self._lock:
            self._reasons[reason] += 1

    def add_whole_graph(self, reason: str) -> None:
        with self._lock:
            self._whole[reason] += 1

    def add_miss(self, reason: str) -> None:
        with self._lock:
            self._misses[reason] += 1

    def add_local(self, reason: str) -> None:
        self.add("compiled_local")
        self.add_reason(reason)

    def add_time(self, kernel: str, seconds: float) -> None:
        with self._lock:
            push = heapq.heappush if len(self._slowest) < SLOWEST else heapq.heappushpop
            push(self._slowest, (seconds, kernel))

    def warn_once(self, topic: str, message: str) -> None:
        with self._lock:
            level = logging.DEBUG if topic in self._warned else logging.WARNING
            self._warned.add(topic)
        log.log(level, "raycompile: %s", message)

    def totals(self) -> Counter[str]:
        """Every counter, and each reason with its prefix."""
        with self._lock:
            reasons = {FALLBACK + reason: count for reason, count in self._reasons.items()}
            reasons |= {WHOLE + reason: count for reason, count in self._whole.items()}
            reasons |= {MISS + reason: count for reason, count in self._misses.items()}
            return self._counts + Counter(reasons)

    def take_increments(self) -> Counter[str]:
        """What was added to the totals since the last call."""
        before, self._published = self._published, self.totals()
        return self._published - before

    def snapshot(self) -> Stats:
        with self._lock:
            return Stats(
                fallback_reasons=dict(self._reasons),
                whole_reasons=dict(self._whole),
                miss_reasons=dict(self._misses),
                slowest=tuple((kernel, seconds) for seconds, kernel in sorted(self._slowest, reverse=True)),
                **self._counts,
            )


counters = Counters()
os.register_at_fork(after_in_child=counters.reset)


def stats() -> Stats:
    """This process's counters, since it started."""
    return counters.snapshot()
