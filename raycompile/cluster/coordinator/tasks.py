"""Background asyncio tasks, whose results nobody awaits."""

import asyncio
from collections.abc import Coroutine

# The event loop holds its tasks only weakly.
_running: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[object, None, None]) -> None:
    _running.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_running.discard)
