"""Sets torch up in a node's template of graph workers, and does one job in a fork of it."""

import gc
import os
import pickle
import socket
import time
import traceback
from pathlib import Path

from raycompile.jobs import archive
from raycompile.jobs.environment import GPU_MODEL_VARIABLE
from raycompile.jobs.job import GraphBuild, Job, Outcome, Verdict
from raycompile.workers.cuda_stub import CudaStub
from raycompile.workers.handler import Handler, Setup

# An actor logs as each job's asker does.
_LOG_VARIABLES = ("TORCH_LOGS", "TORCH_LOGS_OUT", "TORCH_TRACE", "TORCH_DTRACE")


class GraphHandler(Handler):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this is the one to go.
        os.environ.update(
            CUDA_VISIBLE_DEVICES="",
            TORCHINDUCTOR_COMPILE_THREADS="1",
            SYMPY_CACHE_SIZE="50000",  # A large graph's index expressions overflow the usual 1,000.
        )
        for name in () if setup.is_replay else _LOG_VARIABLES:
            os.environ.pop(name, None)
        gc.disable()  # Imports leave little garbage, and looking for it takes a tenth of their time.
        stub = CudaStub(setup.scratch) if (model := os.environ.pop(GPU_MODEL_VARIABLE, "")) else None
        from raycompile.graph.remote.target import FakeCuda

        cuda = FakeCuda(model, stub) if stub else None
        from raycompile.graph.actor.compiler import GraphCompiler

        self._compiler = GraphCompiler(cuda)
        if not setup.is_replay:
            self._compiler.warm_up()
        gc.enable()

    def work_in(self, scratch: str) -> None:
        super().work_in(scratch)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(scratch, "inductor")

    def do(self, job: Job) -> tuple[Outcome, bytes]:
        from raycompile.graph.placement import CompileHereError
        from raycompile.graph.remote import results, target

        assert isinstance(job.build, GraphBuild)
        start, files, detail, reason, is_trusted = time.monotonic(), b"", "", "", True
        try:
            delivery = self._compiler.run(
                job.build,
                lambda part: self.report(pickle.dumps(part)),
                self.await_answer,
                self.setup.is_replay,
            )
            files, is_trusted = archive.pack({results.FILE: pickle.dumps(delivery)}), delivery.is_trusted
        except CompileHereError as error:
            detail, reason = str(error), error.reason
        except Exception:
            detail, reason = traceback.format_exc(), "graph_failed_on_actor"
        if target.refused or "CUDA error" in detail:
            detail, reason = f"It needs {target.refused}. {detail}", "graph_needs_gpu"
        verdict = Verdict.REJECTED if reason else Verdict.BUILT
        outcome = Outcome(
            verdict, socket.gethostname(), time.monotonic() - start, detail, reason, may_store=is_trusted
        )
        return outcome, b"" if reason else files
