"""What graph actors report and return."""

from typing import Any, NamedTuple

from raycompile.graph.tracing import Traced

FILE = "graph.pickle"
"""The one file in the archive of a graph job."""


class Kernel(NamedTuple):
    name: str

    call: str
    """The call of ``async_compile`` that defines it."""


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

    paddings: dict[str, bool]
    """What the actor took for true. The result is not to be used before the asker has timed each."""


class CodeResult(NamedTuple):
    code: bytes
    """Inductor's entry, pickled. It holds kernels as source only."""

    guards: str | None
    kernels: list[Kernel]

    memory_estimate: tuple[Any, ...] | None
    """The arguments of Inductor's signpost, if the asker is recording."""
