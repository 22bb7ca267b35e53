"""The worker process of a graph actor. It holds torch, and compiles each graph in a fork of itself.

So every graph starts from the same state, leaves no memory behind, and pays for no import.
"""

import faulthandler
import gc
import json
import os
import pickle
import shutil
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from raycompile.jobs import archive
from raycompile.jobs.environment import GPU_MODEL_VARIABLE
from raycompile.jobs.job import Job, Outcome, Verdict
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
        from raycompile.inductor.graphs.remote.device_facts import FakeCuda

        cuda = FakeCuda(model, stub) if stub else None
        from raycompile.inductor.worker.graph_compiler import GraphCompiler

        self._compiler = GraphCompiler(cuda)
        if not setup.with_torch:
            self._compiler.warm_up()
        gc.enable()

    def do(self, job: Job) -> tuple[Outcome, bytes]:
        start = time.monotonic()
        shutil.rmtree(self._cache, ignore_errors=True)
        collected = _Collected(self.report)
        if self.setup.with_torch:
            self._compiler.compile(job, collected.add, None)
        else:
            self._compile_in_fork(job, collected)
        verdict, detail, reason = collected.ending
        outcome = Outcome(verdict, socket.gethostname(), time.monotonic() - start, detail, reason)
        return outcome, collected.archive() if verdict is Verdict.BUILT else b""

    def _compile_in_fork(self, job: Job, collected: "_Collected") -> None:
        readers, writers = zip(Pipe(duplex=False), Pipe(duplex=False), strict=True)
        if not (child := os.fork()):
            try:
                self._compiler.compile(job, writers[0].send, writers[1].send)
            finally:
                os._exit(0)
        for writer in writers:
            writer.close()
        _read_to_end(list(readers), collected.add)
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            # The owner reports this process's last output, which has the fork's traceback.
            faulthandler.disable()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), -code) if code < 0 else os._exit(code)


def _read_to_end(readers: list[Connection], on_message: Callable[[Any], None]) -> None:
    while readers:
        for reader in wait(readers):
            assert isinstance(reader, Connection)
            try:
                on_message(reader.recv())
            except (EOFError, OSError):
                readers.remove(reader)
                reader.close()


class _Collected:
    """The messages of one job's compile, each a kind and a content."""

    def __init__(self, report: Callable[[bytes], None]) -> None:
        self._report = report
        self._by_kind: defaultdict[str, list[Any]] = defaultdict(list)

    def add(self, message: tuple[str, Any]) -> None:
        kind, content = message
        self._by_kind[kind].append(content)
        if kind in ("kernel", "padding"):
            self._report(json.dumps(message).encode())

    @property
    def ending(self) -> tuple[Verdict, str, str]:
        """The verdict, what went wrong, and the reason for the asker to count."""
        return next(iter(self._by_kind["end"]), (Verdict.CRASHED, "It exited without a result.", ""))

    def archive(self) -> bytes:
        from raycompile.inductor.graphs.remote.jobs import RESULT, Result

        found = self._by_kind
        result = Result(
            autograds_entry=found["autograd"][0],
            inductors_entries=dict(found["inductor"]),
            kernels=list(dict.fromkeys(found["kernel"])),
            paddings=dict(found["padding"]),
            has_backward=bool(found["backward"]),
            memory_estimates=list(dict(found["memory"]).items()),
        )
        return archive.pack({RESULT: pickle.dumps(result)})
