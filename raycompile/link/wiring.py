"""How the calls of a graph's pieces hand values to one another."""

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from raycompile.cut.plan import Plan
from raycompile.cut.split import Segment
from raycompile.graph import piece_facts
from raycompile.graph.piece_facts import PieceFacts
from raycompile.torch_api.types import AutogradEntry


@dataclass(eq=False)
class Value:
    """An input of the graph, or an output of one call. A tensor that a call has written to is a new value."""

    node: Node
    maker: "Call | None" = None

    position: int = 0
    """Among its maker's outputs."""

    readers: list[tuple["Call", int]] = field(default_factory=list)
    """Each with the value's position among that call's inputs."""

    is_result: bool = False

    @property
    def info(self) -> Any:
        """What AOTAutograd has found out about it in its maker."""
        assert self.maker is not None
        return self.maker.metadata.output_info[self.position]

    @property
    def takes_tangent(self) -> bool:
        return self.maker is not None and piece_facts.takes_tangent(self.info)

    @property
    def tangent_number(self) -> int:
        """Its place among the tangents that its maker's backward graph takes."""
        assert self.maker is not None
        return sum(map(piece_facts.takes_tangent, self.maker.metadata.output_info[: self.position]))

    @property
    def writers(self) -> list["Call"]:
        infos = ((call, call.metadata.input_info[position]) for call, position in self.readers)
        return [call for call, info in infos if info.mutation_type.name != "NOT_MUTATED"]


@dataclass(eq=False)
class Call:
    number: int
    segment: Segment
    entry: AutogradEntry
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def metadata(self) -> Any:
        return self.entry.runtime_metadata

    @property
    def facts(self) -> PieceFacts:
        return piece_facts.of(self.entry)

    @property
    def trains(self) -> bool:
        return self.entry.compiled_bw is not None


class Wiring:
    def __init__(self, plan: Plan, entries: list[AutogradEntry]) -> None:
        """``entries`` has AOTAutograd's for each of the plan's segments."""
        self.flow = plan.flow
        self.inputs = [Value(node) for node in plan.flow.inputs]
        self.calls = [Call(number, *it) for number, it in enumerate(zip(plan.segments, entries, strict=True))]
        latest = {value.node: value for value in self.inputs}
        unhidden = dict(latest)
        for call in self.calls:
            call.inputs = [latest[node] for node in call.segment.inputs]
            for position, value in enumerate(call.inputs):
                value.readers.append((call, position))
            for position, output in enumerate(call.segment.outputs):
                call.outputs.append(value := Value(output.node, call, position))
                latest[output.node] = value
                if not output.is_hidden:
                    unhidden[output.node] = value

        returned = plan.flow.module.graph.output_node().args[0]
        self.results = [unhidden[plan.flow.maker(it)] if isinstance(it, Node) else it for it in returned]
        """What the graph returns: values, and constants."""

        for value in (it for it in self.results if isinstance(it, Value)):
            value.is_result = True
