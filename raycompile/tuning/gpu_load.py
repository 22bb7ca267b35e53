"""Tells whether another process is using the GPU, which makes timings unfit to keep."""

import itertools
import time

_SPINS = 8
_SPIN_CYCLES = 600_000  # About a third of a millisecond.
_FRESH_S = 0.5


def is_shared() -> bool:
    """A GPU serves processes in turns of a millisecond or more, so one of a few equal spins comes out long.

    NVML's figures are averages over up to a second, and include our own work.
    """
    import torch

    events = [torch.cuda.Event(enable_timing=True) for _ in range(_SPINS + 1)]
    torch.cuda._sleep(_SPIN_CYCLES)
    events[0].record()
    spins = []
    for start, end in itertools.pairwise(events):
        torch.cuda._sleep(_SPIN_CYCLES)
        end.record()
        if not start.query():  # Otherwise this thread was held up, and the GPU may have waited for it.
            spins.append((start, end))
    events[-1].synchronize()
    spans = [start.elapsed_time(end) for start, end in spins]
    return bool(spans) and bool(max(spans) > 2 * min(spans))


class LoadWatch:
    """Asks at most twice a second. A single long spin may be chance, so it must be seen again."""

    def __init__(self) -> None:
        self._asked_at = -_FRESH_S
        self._is_shared = False

    def is_shared(self) -> bool:
        if time.monotonic() - self._asked_at > _FRESH_S:
            self._is_shared = is_shared() and (is_shared() or is_shared())
            self._asked_at = time.monotonic()
        return self._is_shared
