"""Counts the uses of timings that are unfit to keep, so that a graph which holds one is not stored.

A timing is untrusted if another process was using the GPU, or if a candidate of its decision crashed. The
graph that is being compiled uses it all the same.
"""

from collections import Counter
from contextvars import ContextVar

from torch._inductor.runtime.cache_dir_utils import cache_dir

# By Inductor's cache folder, whose files can carry such a timing from one graph into the next.
_uses: Counter[str] = Counter()

steps_may_be_running: ContextVar[bool] = ContextVar("raycompile_steps_may_be_running", default=False)
"""Other threads of this process call a graph that is compiling in the background."""


def note_use() -> None:
    _uses[cache_dir()] += 1


def uses() -> int:
    """A graph is fit for the store if this stays the same during its compile."""
    return _uses[cache_dir()]
