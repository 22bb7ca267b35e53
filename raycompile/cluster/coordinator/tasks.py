"""Work that nobody awaits."""

import asyncio
from collections.abc import Coroutine
from typing import Any

# The event loop holds its tasks only weakly.
_running: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> None:
    _running.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_running.discard)
