"""The compile and tuning actors. Each works in a child process, so that no job can crash the actor."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace

import ray

from raycompile.jobs import archive
from raycompile.jobs.job import CppBatch, CppBuild, Job, Outcome, Verdict
from raycompile.jobs.toolchain import Toolchain
from raycompile.workers.mailbox import Mailbox
from raycompile.workers.process import Builder, build_aside
from raycompile.workers.template import NODE_VARIABLE

# A graph can mix Triton and C++, and two jobs with different settings can share a cluster.
_BUILDERS_KEPT = 2
_PROGRESS_S = 1.0

_QUERY_S = 60.0  # The driver hangs on a GPU that has fallen off the bus.

# Asks CUDA, as torch does, but makes no context. nvidia-smi would give a MIG slice its whole GPU's name.
_PRINT_GPU_MODEL = """
import ctypes
cuda, gpu, name = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(256)
if error := cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(gpu), 0) or cuda.cuDeviceGetName(name, 256, gpu):
    raise SystemExit(f"CUDA error {error}")
print(name.value.decode())
"""


class CompileActor:
    """Builds one job at a time. One for kernels holds one of Ray's CPUs, and one for graphs only memory."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._builders: dict[Toolchain, Builder] = {}
        self._run, self._mailbox, self._switching = 0, Mailbox(), threading.Lock()

    def __repr__(self) -> str:
        """Ray's dashboard shows this."""
        return f"raycompile {self._name}"

    def prepare(self, toolchain: Toolchain) -> tuple[str, Outcome | None]:
        """This node's id, and what keeps it from building with ``toolchain``, if anything."""
        return ray.get_runtime_context().get_node_id(), self._builder(toolchain).prepare()

    @ray.method(num_returns=2)  # type: ignore[untyped-decorator]
    def build(
        self, jobs: tuple[Job, ...], timeout_s: float, run: int
    ) -> tuple[Sequence[Outcome], Sequence[bytes]]:
        """The outcome and the files of each job. If a run that they shared fails, there is one outcome."""
        builder = self._builder(jobs[0].toolchain)
        if len(jobs) == 1 or not jobs[0].batch:
            with contextlib.closing(self._mailbox_of(run)) as mailbox:
                outcomes, archives = zip(*(builder.build(it, timeout_s, mailbox) for it in jobs), strict=True)
            return outcomes, archives
        batch = CppBatch(tuple(job.build for job in jobs if isinstance(job.build, CppBuild)))
        outcome, files = builder.build(replace(jobs[0], build=batch), timeout_s)
        if outcome.verdict is not Verdict.BUILT:
            return [outcome], []
        share = replace(outcome, seconds=outcome.seconds / len(jobs), batch_size=len(jobs))
        return [share] * len(jobs), list(archive.unpack(files).values())

    def progress(self, run: int) -> tuple[bytes, ...]:
        """The next parts that the job reports. This and ``answer`` run on other threads than ``build``."""
        return self._mailbox_of(run).take_parts(_PROGRESS_S)

    def answer(self, run: int, name: str, value: bytes) -> None:
        self._mailbox_of(run).put_answer(name, value)

    def _mailbox_of(self, run: int) -> Mailbox:
        """The coordinator numbers an actor's runs. A call about one may come before it, or after its end."""
        with self._switching:
            if run > self._run:
                self._run, self._mailbox = run, Mailbox()
            return self._mailbox if run == self._run else Mailbox()

    def precompile(self, header: Job) -> None:
        build_aside(header)

    def ping(self) -> None:
        """Answered on a second thread, even during a build."""

    def _builder(self, toolchain: Toolchain) -> Builder:
        node = os.environ.get(NODE_VARIABLE) or ray.get_runtime_context().get_node_id()
        builder = self._builders.pop(toolchain, None) or Builder(toolchain, node=node)
        if len(self._builders) == _BUILDERS_KEPT:
            self._builders.pop(next(iter(self._builders))).close()
        self._builders[toolchain] = builder
        return builder


class TuningActor:
    """Times candidates on one GPU: ``gpu`` if given, or else the one that Ray reserved for this actor."""

    def __init__(self, name: str, gpu: str | None) -> None:
        self._name = name
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        self._builder: Builder | None = None

    def __repr__(self) -> str:
        return f"raycompile {self._name}"

    def ping(self) -> None:
        pass

    def model(self) -> str:
        """The name that torch gives this actor's GPU."""
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # Makes CUDA number GPUs as Ray does.
        query = [sys.executable, "-c", _PRINT_GPU_MODEL]
        return subprocess.check_output(query, text=True, timeout=_QUERY_S).strip()

    def prepare(self, toolchain: Toolchain) -> Outcome | None:
        return self._builder_for(toolchain).prepare()

    def time(self, job: Job, timeout_s: float) -> Outcome:
        return self._builder_for(job.toolchain).build(job, timeout_s)[0]

    def _builder_for(self, toolchain: Toolchain) -> Builder:
        if self._builder is None or self._builder.toolchain != toolchain:
            if self._builder is not None:
                self._builder.close()
            self._builder = Builder(toolchain)
        return self._builder
