"""Python's garbage collector would take a tenth of a compile, walking graphs that are all still in use."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_THRESHOLDS = (50_000, 20, 100)

_lock = threading.Lock()
_saved: list[tuple[int, int, int]] = []


@contextlib.contextmanager
def collecting_less() -> Iterator[None]:
    """Young garbage, which is most of it, is still collected."""
    with _lock:
        _saved.append(thresholds := gc.get_threshold())
        if 0 < thresholds[0] < _THRESHOLDS[0]:
            gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_saved.pop())
