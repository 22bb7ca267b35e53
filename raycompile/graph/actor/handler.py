"""The worker process of a graph actor. It holds torch, and does each job in a fork of itself.

So every job starts from the same state, leaves no memory behind, and pays for no import.
"""

import contextlib
import faulthandler
import gc
import json
import os
import pickle
import shutil
import signal
import socket
import time
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path

from raycompile.jobs import archive
from raycompile.jobs.environment import GPU_MODEL_VARIABLE
from raycompile.jobs.job import GraphBuild, Job, Outcome, Verdict
from raycompile.workers.cuda_stub import CudaStub
from raycompile.workers.handler import Handler, Setup


class GraphHandler(Handler):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this is the one to go.
        self._cache = Path(setup.scratch, "inductor")
        os.environ.update(
            CUDA_VISIBLE_DEVICES="",
            TORCHINDUCTOR_CACHE_DIR=str(self._cache),
            TORCHINDUCTOR_COMPILE_THREADS="1",
            SYMPY_CACHE_SIZE="50000",  # A large graph's index expressions overflow the usual 1,000.
        )
        gc.disable()  # Imports leave little garbage, and looking for it takes a tenth of their time.
        stub = CudaStub(setup.scratch) if (model := os.environ.pop(GPU_MODEL_VARIABLE, "")) else None
        from raycompile.graph.remote.target import FakeCuda

        cuda = FakeCuda(model, stub) if stub else None
        from raycompile.graph.actor.compiler import GraphCompiler

        self._compiler = GraphCompiler(cuda)
        if not setup.with_torch:
            self._compiler.warm_up()
        gc.enable()

    def do(self, job: Job) -> tuple[Outcome, bytes]:
        shutil.rmtree(self._cache, ignore_errors=True)
        if self.setup.with_torch:
            return self._compile(job, self.report)
        reader, writer = Pipe(duplex=False)
        if not (child := os.fork()):
            try:
                writer.send(self._compile(job, writer.send))
            finally:
                os._exit(0)
        writer.close()
        answer = Outcome(Verdict.CRASHED, socket.gethostname(), detail="It exited without a result."), b""
        with reader, contextlib.suppress(EOFError, OSError):
            while isinstance(message := reader.recv(), bytes):
                self.report(message)
            answer = message
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            # The owner reports this process's last output, which has the fork's traceback.
            faulthandler.disable()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), -code) if code < 0 else os._exit(code)
        return answer

    def _compile(self, job: Job, report: Callable[[bytes], None]) -> tuple[Outcome, bytes]:
        from raycompile.graph.placement import CompileHereError
        from raycompile.graph.remote import results, target

        assert isinstance(job.build, GraphBuild)
        start, files, detail, reason = time.monotonic(), b"", "", ""
        try:
            result = self._compiler.run(
                job.build, lambda it: report(json.dumps(it).encode()), self.setup.with_torch
            )
            files = archive.pack({results.FILE: pickle.dumps(result)})
        except CompileHereError as error:
            detail, reason = str(error), error.reason
        except Exception:
            detail, reason = traceback.format_exc(), "graph_failed_on_actor"
        if target.refused or "CUDA error" in detail:
            detail, reason = f"It needs {target.refused}. {detail}", "graph_needs_gpu"
        verdict = Verdict.REJECTED if reason else Verdict.BUILT
        outcome = Outcome(verdict, socket.gethostname(), time.monotonic() - start, detail, reason)
        return outcome, b"" if reason else files
