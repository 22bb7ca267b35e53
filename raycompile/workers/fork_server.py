"""Does jobs in a fork of this process, so that slow imports are paid once however many forks are ended."""

import contextlib
import multiprocessing
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from raycompile.jobs.job import Job, Outcome, Verdict
from raycompile.system.processes import describe_exit


class ForkServer:
    """Runs jobs in one forked child at a time."""

    def __init__(self, do_in_fork: Callable[[Job], Outcome]) -> None:
        self._do_in_fork = do_in_fork
        self._fork: tuple[BaseProcess, Connection] | None = None

        self.jobs_in_fork = 0
        """How many jobs the running fork has been given. Zero if there is none."""

    def do(self, job: Job) -> Outcome:
        """Starts a fork if none is running. After a crash, call ``end_fork``."""
        process, connection = self._fork or self._start_fork()
        self.jobs_in_fork += 1
        try:
            connection.send(job)
            outcome: Outcome = connection.recv()
        except (EOFError, OSError):
            process.join(2)
            return Outcome(Verdict.CRASHED, socket.gethostname(), detail=describe_exit(process.exitcode or 0))
        return outcome

    def end_fork(self) -> None:
        if self._fork is not None:
            (process, connection), self._fork, self.jobs_in_fork = self._fork, None, 0
            process.kill()
            process.join()
            connection.close()

    def _start_fork(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=self._serve, args=(theirs, ours))
        process.start()
        theirs.close()
        self._fork = process, ours
        return self._fork

    def _serve(self, parent: Connection, parents_end: Connection) -> None:
        parents_end.close()
        with contextlib.suppress(EOFError):
            while True:
                parent.send(self._do_in_fork(parent.recv()))
