"""The calls that make one autograd node, and what goes into and out of it.

A graph is one node. Under DDP it is one for each bucket of gradients, as in stock, so that a bucket can be
reduced while the next is computed.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import distributed
from torch._functorch._aot_autograd.schemas import OutputType

from raycompile.cut.plan import weight_bytes
from raycompile.link.wiring import Call, Value, Wiring


class Base(NamedTuple):
    """A tensor that several results are views of. AOTAutograd has it returned too, and makes them from it."""

    call: Call
    number: int

    @classmethod
    def all_of(cls, call: Call) -> list["Base"]:
        return [cls(call, number) for number in range(call.metadata.num_intermediate_bases)]


@dataclass(frozen=True)
class AutogradNode:
    calls: list[Call]
    inputs: list[Value]
    outputs: list[Value]
    bases: list[Base]

    @property
    def trains(self) -> bool:
        return any(call.trains for call in self.calls)


def group(wiring: Wiring, ddp_bucket_bytes: int) -> list[AutogradNode]:
    groups: list[list[Call]] = [[]]
    room = min(ddp_bucket_bytes, distributed._DEFAULT_FIRST_BUCKET_BYTES) if ddp_bucket_bytes else 0
    for call in reversed(wiring.calls):
        groups[0].insert(0, call)
        room -= weight_bytes(call.segment) if ddp_bucket_bytes else 0
        if (
            ddp_bucket_bytes
            and room <= 0
            and call.number
            and _gets_gradient_from_later(wiring.calls[call.number - 1])
        ):
            groups.insert(0, [])
            room = ddp_bucket_bytes
    return [_node(wiring, calls) for calls in groups]


def _gets_gradient_from_later(call: Call) -> bool:
    """Otherwise a node that ends with it might be skipped, and DDP would miss its weights' gradients."""
    return any(value.takes_tangent and value.readers for value in call.outputs)


def _node(wiring: Wiring, calls: list[Call]) -> AutogradNode:
    """Its inputs are in the graph's order, which is the order in which their gradients arrive."""
    first, last = calls[0].number, calls[-1].number
    earlier = (value for call in wiring.calls[:first] for value in call.outputs)
    inputs = [
        it for it in (*wiring.inputs, *earlier) if any(first <= call.number <= last for call, _ in it.readers)
    ]
    results = (it for it in wiring.results if isinstance(it, Value) and it.maker in calls)
    read_later = (
        it for call in calls for it in call.outputs if it.readers and it.readers[-1][0].number > last
    )
    bases = [base for call in calls for base in Base.all_of(call)]
    return AutogradNode(calls, inputs, list(dict.fromkeys((*results, *read_later))), bases)


VIEWS_OF_BASES = (OutputType.alias_of_intermediate, OutputType.alias_of_intermediate_save_as_output)
