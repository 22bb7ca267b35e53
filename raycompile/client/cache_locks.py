"""The locks by which processes that share a cache folder build each kernel once between them."""

import logging
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from raycompile.client.ticket import Ticket

log = logging.getLogger(__name__)

_WAIT_S = 60.0
_HEAVY_WAIT_S = 600.0  # For CUTLASS and the like.


class CacheLocks:
    """The file locks that a client holds for its local builds. Used from one thread, and never blocks.

    A job that waits for its lock thus takes no build slot, and ranks that ask for the same kernels in the
    same order still build different ones side by side.
    """

    def __init__(self) -> None:
        self._held: dict[int, BaseFileLock] = {}

    def try_acquire(self, ticket: Ticket, now: float) -> bool:
        """Whether to build now: we got the lock, locks do not work here, or the wait for it timed out."""
        path = Path(ticket.request.destination.lock)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            (lock := FileLock(path)).acquire(blocking=False)
        except Timeout:
            if ticket.locked_out_at is None:
                ticket.locked_out_at = now
            wait_s = _HEAVY_WAIT_S if ticket.request.job.toolchain.memory else _WAIT_S
            return now - ticket.locked_out_at > wait_s
        except (OSError, NotImplementedError):  # Some network file systems have no locks.
            log.debug("cannot lock %s", path, exc_info=True)
        else:
            self._held[ticket.id] = lock
        return True

    def release(self, ticket_id: int) -> None:
        if (lock := self._held.pop(ticket_id, None)) is not None:
            lock.release()

    def close(self) -> None:
        for ticket_id in list(self._held):
            self.release(ticket_id)
