"""Decides, within the backend's call, whether a graph's compile can outlast that call."""

import functools
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from raycompile.inductor.background import pending
from raycompile.inductor.background.late_guards import LateGuards
from raycompile.inductor.background.swap import Swap
from raycompile.inductor.background.switch import Switch
from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.tasks import Compiled, Task
from raycompile.inductor.graphs.remote.dispatch import Dispatch
from raycompile.inductor.graphs.remote.remote_graph import Stage
from raycompile.report.counters import counters


class Deferral:
    """Give ``compile_all`` to whatever cuts the graph, and its result to ``runnable``."""

    def __init__(self, compilation: Compilation, graph: GraphModule, inputs: Sequence[object]) -> None:
        self._compilation, self._graph, self._inputs = compilation, graph, inputs
        _LazyGraphModule.force_recompile(graph)
        self._eager: Compiled = graph.forward  # Inductor's first passes are about to change the graph.
        self._dispatch: Dispatch | None = None

    def compile_all(self, tasks: Sequence[Task]) -> list[Compiled]:
        """The functions may be called only after the swap."""
        dispatch, self._dispatch = Dispatch(self._compilation, tasks), None
        try:
            dispatch.send()
            if not dispatch.has(Stage.SENT) or dispatch.has(Stage.FOR_HERE):
                return dispatch.finish()
            if reason := _obstacle(self._graph):
                counters.add_reason(reason)
                return dispatch.finish()
            self._dispatch = dispatch
            return [functools.partial(dispatch.run, index) for index in range(len(tasks))]
        finally:
            if self._dispatch is None:
                dispatch.cancel()

    def runnable(self, compiled: Compiled) -> Compiled:
        """What Dynamo is to call."""
        swap = None
        if self._dispatch is not None:
            swap = Swap(self._compilation, self._dispatch, LateGuards(self._graph, self._inputs))
        switch = Switch(self._eager, compiled, swap)

        def run(*inputs: object) -> Sequence[object]:
            return switch.choose(inputs)(*inputs)

        if swap is not None:
            pending.add(swap, run)
        return run


def _obstacle(graph: GraphModule) -> str | None:
    modules = (it for it in graph.modules() if isinstance(it, GraphModule))
    if any(str(node.target).startswith("flex_attention") for it in modules for node in it.graph.nodes):
        return "background_cannot_run_eagerly"
    distributed = torch.distributed
    has_peers = (
        distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    )
    if has_peers and not _each_output_needs_every_input(graph):
        return "background_ranks_could_differ"
    return None if pending.has_room() else "background_is_full"


def _each_output_needs_every_input(graph: GraphModule) -> bool:
    """Otherwise an input may get zeros from the compiled backward, and no gradient from the eager one.

    DDP and FSDP start collectives as gradients arrive, so ranks that have not all swapped would not match.
    """
    reached: dict[Node, int] = {}  # A bit for each input that the node's gradient flows to.
    every_input = 0
    for index, node in enumerate(graph.graph.nodes):
        values = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
        if any(isinstance(it, torch.Tensor) and it.requires_grad for it in values):
            reached[node] = 0
            if node.op == "placeholder":
                reached[node] = 1 << index
                every_input |= 1 << index
            for source in node.all_input_nodes:
                reached[node] |= reached.get(source, 0)
    return all(
        reached.get(it, every_input) == every_input for it in graph.graph.output_node().all_input_nodes
    )
