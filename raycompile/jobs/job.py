"""One build, as plain data, and how it went."""

import enum
from dataclasses import dataclass
from typing import Literal

from raycompile.jobs.store_spec import Name, StoreSpec
from raycompile.jobs.toolchain import Toolchain
from raycompile.jobs.trial import Timing, Trial
from raycompile.jobs.triton_program import Program

MAX_JOB_BYTES = 16 * 2**20
"""The largest source that is sent to the cluster. Kernels are tens of kilobytes; wrappers a few megabytes."""


@dataclass(frozen=True)
class TritonBuild:
    """One Triton kernel in one config."""

    source: str
    """The whole file, since Triton's hash covers the line number of the kernel's ``def``."""

    path: str
    """Where the asker has that file. It goes into line info and device-side assertion messages."""

    module: str
    function: str

    arguments: bytes
    """The signature, constants, attributes, target and options, in a cloudpickle."""

    hash: str
    """Triton's hash on the asker. A worker that gets another one builds nothing."""

    @property
    def sources(self) -> dict[str, str]:
        return {f"{self.function}.py": self.source}


@dataclass(frozen=True)
class HandwrittenBuild:
    """One of the program's own Triton kernels in one config."""

    program: Program
    hash: str
    """As in a TritonBuild."""

    @property
    def sources(self) -> dict[str, str]:
        return {f"{n}.{it.qualified_name}.py": it.source for n, it in enumerate(self.program.functions)}


@dataclass(frozen=True)
class CppStep:
    """One run of the compiler, in a folder that holds the job's sources and earlier outputs.

    Without inputs, it only precompiles its header.
    """

    flags: tuple[str, ...]
    inputs: tuple[str, ...]
    link_flags: tuple[str, ...]
    output: str

    header: str | None
    """A header to include first, which is worth precompiling."""


@dataclass(frozen=True)
class CppBuild:
    """One shared library or object file, from C++, CUDA or HIP."""

    sources: dict[str, str]
    steps: tuple[CppStep, ...]


@dataclass(frozen=True)
class CppBatch:
    """Several kernels for one run of the compiler. The result is an archive of their archives."""

    builds: tuple[CppBuild, ...]

    @property
    def sources(self) -> dict[str, str]:
        numbered = enumerate(build.sources.items() for build in self.builds)
        return {f"{index}.{name}": text for index, items in numbered for name, text in items}


@dataclass(frozen=True)
class GraphBuild:
    """A graph of Dynamo's to trace, or an ATen graph to generate code for. It holds no weights."""

    snapshot: bytes
    """The graph, its inputs' shapes and the state of the asker's process, in a pickle."""

    code: str
    """The graph as Python, for people to read."""

    stage: Literal["trace", "forward", "backward"] = "trace"

    corrections: tuple[object, ...] = ()
    """For a backward graph: the fields of ``aten.Corrections``."""

    @property
    def sources(self) -> dict[str, str]:
        return {"graph.py": self.code}


@dataclass(frozen=True)
class Job:
    """One unit of work for a worker: a build, a timing or a graph."""

    key: str
    """Equal keys give interchangeable results."""

    name: str
    toolchain: Toolchain
    build: TritonBuild | HandwrittenBuild | CppBuild | CppBatch | Trial | GraphBuild

    batch: str = ""
    """Jobs with the same non-empty value can be built in one run of the compiler."""

    @property
    def size(self) -> int:
        pickled = self.build.snapshot if isinstance(self.build, GraphBuild) else b""
        return len(pickled) + sum(map(len, self.build.sources.values()))

    @property
    def is_graph(self) -> bool:
        return isinstance(self.build, GraphBuild)

    def name_in(self, store: StoreSpec) -> Name:
        """Where a store keeps the result."""
        return store.name("graphs" if self.is_graph else "kernels", self.key)


class Verdict(enum.Enum):
    """How a job ended."""

    BUILT = "built"
    """The job succeeded: a build made its files, or a trial was timed."""

    REJECTED = "rejected"
    """The compiler found fault with the kernel."""

    UNABLE = "unable"
    """The worker could not get as far as a verdict: a missing import, a full disk."""

    UNFIT = "unfit"
    """The worker's machine lacks the toolchain."""

    CRASHED = "crashed"
    TIMED_OUT = "timed out"

    LOST = "lost"
    """The worker or its node went away, which says nothing about the kernel."""


@dataclass(frozen=True)
class Outcome:
    """The result of one try at a job, apart from its files."""

    verdict: Verdict
    host: str
    seconds: float = 0.0

    detail: str = ""
    """The traceback, the compiler's message or the worker's last output."""

    error_type: str = ""
    """The name of the exception's class. The exception itself often would not unpickle."""

    timing: Timing | None = None

    worker: str = ""
    """The name of the actor, or of the local builder."""

    batch_size: int = 1
    """How many jobs shared the run. ``seconds`` is one equal share."""
    may_store: bool = True
    """False for a graph whose code rests on an untrusted timing."""

    @property
    def lane(self) -> str:
        return f"{self.worker} on {self.host}" if self.worker else self.host


class RejectedError(Exception):
    """Raised on a worker when the compiler rejects a kernel. The text is what Inductor would show."""

    def __init__(self, message: str, error_type: str) -> None:
        super().__init__(message)
        self.error_type = error_type
