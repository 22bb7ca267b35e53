"""Inductor keeps images channels-last around convolutions. They stay so across cuts."""

from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor.graph import GraphLowering
from torch.fx import Graph, Node

from raycompile.cut.flow import Flow, name_of, value_of, with_subgraphs

_CONV2D = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_ATEN_NODES_A_STEP = 4


class Images:
    def __init__(self, flow: Flow) -> None:
        steps = [inner for step in flow.steps for inner in with_subgraphs(step)]
        convolutions = [it for it in steps if name_of(it) == "conv2d" and _is_image(value_of(it))]

        self.prefers_channels_last = bool(convolutions) and _inductors_choice(
            convolutions, len(steps), is_inference=not flow.may_train
        )
        around = (it for step in convolutions for it in (step, _arguments(step)["input"]))
        self._shapes = {str(value_of(it).shape) for it in around if self.prefers_channels_last}

    def __contains__(self, node: Node) -> bool:
        """Whether this value, which eager has contiguous, is to cross a cut channels-last."""
        value = value_of(node)
        is_fixed = _is_image(value) and not value._has_symbolic_sizes_strides
        return is_fixed and str(value.shape) in self._shapes and value.is_contiguous()


def _is_image(value: Any) -> bool:
    return type(value) is torch._subclasses.FakeTensor and value.dim() == 4


def _arguments(convolution: Node) -> dict[str, Node]:
    return _CONV2D | dict(zip(_CONV2D, convolution.args, strict=False)) | convolution.kwargs  # type: ignore[no-any-return]


def _inductors_choice(convolutions: list[Node], steps: int, is_inference: bool) -> bool:
    """Its heuristic looks at a traced graph's convolutions, and at how many other nodes there are."""
    graph = Graph()

    def with_value(node: Node, like: Node) -> Node:
        node.meta["val"] = value_of(like)
        return node

    for step in convolutions:
        given = _arguments(step)
        tensors = [with_value(graph.placeholder(name), given[name]) for name in ("input", "weight")]
        geometry = [
            [it] * 2 if type(it) is int else it
            for it in (given["stride"], given["padding"], given["dilation"])
        ]
        if isinstance(geometry[1], str):  # Only the estimate of its work depends on the padding.
            geometry[1] = [size // 2 for size in value_of(given["weight"]).shape[2:]]
        arguments = (*tensors, None, *geometry, False, [0, 0], given["groups"])
        with_value(graph.call_function(torch.ops.aten.convolution.default, arguments), step)
    nodes = [*graph.nodes, *[tensors[0]] * (_ATEN_NODES_A_STEP * steps - len(graph.nodes))]
    fake_mode = value_of(convolutions[0]).fake_mode
    with torch._inductor.virtualized.V.set_fake_mode(fake_mode):
        return bool(
            GraphLowering.decide_layout_opt(
                SimpleNamespace(graph=SimpleNamespace(nodes=nodes)), is_inference=is_inference
            )
        )
