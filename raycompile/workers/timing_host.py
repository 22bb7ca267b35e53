"""Holds torch without a CUDA context, and times in forks of itself.

Only the end of a process gives back all its GPU memory, or cures a ruined context. Importing torch again
would take ten times as long as a fork does.
"""

import contextlib
import importlib
import multiprocessing
import os
import shutil
import socket
import time
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.trial import Method, Trial
from raycompile.processes import describe_exit
from raycompile.workers.rejection import RejectedError

_TRIALS_A_FORK = 2000  # It keeps every module that it has loaded.


class TimingHost:
    def __init__(self, scratch: str) -> None:
        self._modules = Path(scratch, "inductor")
        os.environ.update(
            TRITON_CACHE_DIR=os.path.join(scratch, "triton"),
            TORCHINDUCTOR_CACHE_DIR=str(self._modules),
            TORCHINDUCTOR_COMPILE_THREADS="1",
        )
        import torch

        # Inductor asks as it is imported. The real answer would start CUDA, which no fork could then use.
        is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: True
        importlib.import_module("torch._inductor.runtime.benchmarking")
        torch.cuda.is_available = is_available
        importlib.import_module("raycompile.workers.timing")
        importlib.import_module(
            "triton.runtime.cache"
        ).triton_key()  # Reads all of libtriton, once for all forks.
        self._fork: tuple[BaseProcess, Connection] | None = None
        self._trials = 0

    def do(self, trial: Trial) -> Outcome:
        if trial.method is Method.REST or self._trials >= _TRIALS_A_FORK:
            self._end_fork()
        if trial.method is Method.REST or (trial.method is Method.WAKE and self._fork is not None):
            return Outcome(Verdict.BUILT, socket.gethostname())
        process, connection = self._fork or self._start_fork()
        self._trials += 1
        try:
            connection.send(trial)
            outcome: Outcome = connection.recv()
        except (EOFError, OSError):
            process.join(2)
            outcome = Outcome(
                Verdict.CRASHED, socket.gethostname(), detail=describe_exit(process.exitcode or 0)
            )
        if outcome.verdict in (Verdict.CRASHED, Verdict.UNABLE):
            self._end_fork()
        return outcome

    def _start_fork(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, ours))
        process.start()
        theirs.close()
        self._fork, self._trials = (process, ours), 0
        return self._fork

    def _end_fork(self) -> None:
        if self._fork is not None:
            (process, connection), self._fork, self._trials = self._fork, None, 0
            process.kill()
            process.join()
            connection.close()
            shutil.rmtree(self._modules, ignore_errors=True)


def _serve(host: Connection, other_end: Connection) -> None:
    from raycompile.workers.timing import Timer

    other_end.close()
    timer = None
    with contextlib.suppress(EOFError):
        while True:
            trial = host.recv()
            start, verdict, detail, timing = time.monotonic(), Verdict.BUILT, "", None
            try:
                timer = timer or Timer()
                timing = timer.time(trial)
            except RejectedError as error:
                verdict, detail = Verdict.REJECTED if Timer.is_sound() else Verdict.CRASHED, str(error)
            except Exception:
                verdict, detail = Verdict.UNABLE, traceback.format_exc()
            host.send(Outcome(verdict, socket.gethostname(), time.monotonic() - start, detail, timing=timing))
