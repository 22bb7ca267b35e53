"""What graph actors report and return."""

from typing import Any, NamedTuple

from raycompile.graph.remote.logs import Output
from raycompile.graph.tracing import Traced
from raycompile.tuning.at_codegen import MadeUpInputs
from raycompile.tuning.questions import Question

FILE = "graph.pickle"
"""The one file in the archive of a graph job."""


class Kernel(NamedTuple):
    name: str

    call: str
    """The call of ``async_compile`` that defines it."""
    inputs: MadeUpInputs | None = None
    """For the search for its config, if the options ask for one."""


class Asked(NamedTuple):
    name: str
    """A digest of the question."""
    question: Question


class Awaited(NamedTuple):
    """The actor can do no more until it has the answer of this name."""

    name: str


Part = Kernel | Asked | Awaited
"""What an actor reports as it goes."""


class PackedGraph(NamedTuple):
    """An ATen graph that is ready to be a job. The driver unpacks it only to generate the code itself."""

    snapshot: bytes
    code: str

    digest: str | None
    """Of all that its code depends on, the same for every GPU. None if an actor is not to generate it."""


class TraceResult(NamedTuple):
    traced: Traced[PackedGraph]
    """Its entry is pickled, and names the job's GPU."""

    guards: str | None


class CodeResult(NamedTuple):
    code: bytes
    """Inductor's entry, pickled. It holds kernels as source only."""

    guards: str | None
    kernels: list[Kernel]

    memory_estimate: tuple[Any, ...] | None
    """The arguments of Inductor's signpost, if the asker is recording."""


class Delivery(NamedTuple):
    """The content of ``FILE``."""

    result: TraceResult | CodeResult
    output: list[Output]
    is_trusted: bool
    """False if it rests on a timing that is unfit to keep."""
