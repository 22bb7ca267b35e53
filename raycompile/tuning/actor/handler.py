"""The worker process of a tuning actor. It holds torch without a CUDA context, and times in forks of itself.

Only the end of a process gives back all its GPU memory, or cures a ruined context. Importing torch again
would take ten times as long as a fork does.
"""

import importlib
import os
import shutil
import socket
import time
import traceback
from pathlib import Path

from raycompile.jobs.job import Job, Outcome, RejectedError, Verdict
from raycompile.jobs.trial import Method, Trial
from raycompile.workers.fork_server import ForkServer
from raycompile.workers.handler import Handler, Setup

_TRIALS_PER_FORK = 2000  # A fork keeps every module that it has loaded.


class TimingHandler(Handler):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._modules = Path(setup.scratch, "inductor")
        os.environ.update(
            TRITON_CACHE_DIR=os.path.join(setup.scratch, "triton"),
            TORCHINDUCTOR_CACHE_DIR=str(self._modules),
            TORCHINDUCTOR_COMPILE_THREADS="1",
        )
        import torch

        # Inductor asks as it is imported. The real answer would start CUDA, which no fork could then use.
        is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: True
        importlib.import_module("torch._inductor.runtime.benchmarking")
        torch.cuda.is_available = is_available
        from triton.runtime.cache import triton_key

        from raycompile.tuning.actor.timing import Timer

        triton_key()  # Reads all of libtriton, once for all forks.
        self._timer = Timer()
        self._forks = ForkServer(self._time)

    def do(self, job: Job) -> tuple[Outcome, bytes]:
        assert isinstance(job.build, Trial)
        method = job.build.method
        if method is Method.RELEASE_GPU or self._forks.jobs_in_fork >= _TRIALS_PER_FORK:
            self._end_fork()
        if method is Method.RELEASE_GPU or (method is Method.INIT_GPU and self._forks.jobs_in_fork):
            return Outcome(Verdict.BUILT, socket.gethostname()), b""
        outcome = self._forks.do(job)
        if outcome.verdict in (Verdict.CRASHED, Verdict.UNABLE):
            self._end_fork()
        return outcome, b""

    def _end_fork(self) -> None:
        if self._forks.jobs_in_fork:
            self._forks.end_fork()
            shutil.rmtree(self._modules, ignore_errors=True)

    def _time(self, job: Job) -> Outcome:
        """Runs in the fork."""
        assert isinstance(job.build, Trial)
        start, verdict, detail, timing = time.monotonic(), Verdict.BUILT, "", None
        try:
            timing = self._timer.time(job.build)
        except RejectedError as error:
            verdict, detail = Verdict.REJECTED if self._timer.is_sound() else Verdict.CRASHED, str(error)
        except Exception:
            verdict, detail = Verdict.UNABLE, traceback.format_exc()
        return Outcome(verdict, socket.gethostname(), time.monotonic() - start, detail, timing=timing)
