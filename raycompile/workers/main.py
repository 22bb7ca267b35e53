"""A worker process: it sets up for one toolchain, and then answers jobs until its owner goes."""

import contextlib
import faulthandler
import functools
import os
import resource
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from raycompile.system.processes import lower_priority
from raycompile.workers.handler import Handler, start_handler


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def _await_answer(owner: Connection, name: str) -> bytes:
    owner.send(name)
    return bytes(owner.recv())


def main(fd: int, handler: Handler | None = None) -> None:
    """A fork of the node's template has its ``handler`` already."""
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The owner tells a crash by the end of the connection, so a compiler must not hold it open.
    os.set_inheritable(fd, False)
    owner = Connection(fd)
    os.register_at_fork(after_in_child=owner.close)
    with contextlib.suppress(EOFError):
        setup = owner.recv()
        if handler is None:
            handler = start_handler(setup)
        else:
            handler.work_in(setup.scratch)
        if setup.kind != "tuning":
            lower_priority()  # A driver or a timer on the same cores is the critical path.
        handler.report, handler.await_answer = owner.send, functools.partial(_await_answer, owner)
        owner.send(None)
        while True:
            outcome, packed = handler.do(owner.recv())
            sys.stdout.flush()
            owner.send((outcome, packed, _resident_bytes()))
