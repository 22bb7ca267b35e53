"""What is asked of the compiler: one of Dynamo's graphs, or a piece of one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from raycompile.report import activity
from raycompile.torch_api.traits import all_steps, tunes_widely

# Rough times for stock's compile, from the sizes of Llama's, GPT-2's and ResNet's graphs.
_SECONDS_A_STEP = 0.015
_TRAINING_FACTOR = 3
_TUNING_FACTOR = 4
_HEAVY_STEPS = 15
_HEAVY = ("conv", "batch_norm", "attention")

_LINKING = "raycompile_linking"


class Request(NamedTuple):
    name: str
    """For the user, in errors and on the timeline."""

    graph: GraphModule

    inputs: Sequence[object]
    """Examples, real or fake."""

    @property
    def estimated_s(self) -> float:
        """How long stock would take over it."""
        factor = _TRAINING_FACTOR if trains(self.inputs) else 1
        factor *= _TUNING_FACTOR if tunes_widely() else 1
        return compile_effort(all_steps(self.graph)) * _SECONDS_A_STEP * factor

    @property
    def has_slow_kernels(self) -> bool:
        """A kernel that sorts, as for flex attention's block mask, can take ten seconds to build."""
        names = (getattr(step.target, "__name__", step.target) for step in all_steps(self.graph))
        return any(name in ("sort", "argsort") for name in names)


class Linking(NamedTuple):
    """How a piece's code must fit its neighbours'. Numbers are positions among its inputs or outputs."""

    crossing_inputs: tuple[int, ...] = ()
    """Those that an earlier piece makes."""

    image_inputs: tuple[int, ...] = ()
    image_outputs: tuple[int, ...] = ()
    """Those that cross channels-last, as do their gradients, though they are traced with eager's strides."""

    prefers_channels_last: bool = False
    """What Inductor would decide for the whole graph. A piece by itself might come to the opposite."""

    def attach(self, piece: GraphModule) -> None:
        """As a note on the graph it is in the piece's key, and travels with it."""
        piece.graph.output_node().meta[_LINKING] = self

    @staticmethod
    def of(graph: GraphModule) -> "Linking | None":
        """None for a whole graph."""
        return graph.graph.output_node().meta.get(_LINKING)  # type: ignore[no-any-return]


def compile_effort(steps: Iterable[Node]) -> int:
    """The time that Inductor takes over these steps of Dynamo's is about in proportion to this."""
    names = (getattr(step.target, "__name__", "") for step in steps)
    return sum(1 + _HEAVY_STEPS * any(word in name for word in _HEAVY) for name in names)


def trains(inputs: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(it, torch.Tensor) and it.requires_grad for it in inputs)


def graph_name() -> str:
    """Dynamo's number for the frame's compile, as its logs show it, and the frame's own name."""
    frame = activity.outermost_step()
    return f"graph {torch._guards.CompileContext.current_compile_id() or ''}".strip() + (
        frame and f" of {frame}"
    )
