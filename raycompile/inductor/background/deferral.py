"""Decides, within the backend's call, whether a graph's compile can outlast that call."""

import functools
from collections.abc import Sequence

from torch._guards import CompileContext
from torch.fx import GraphModule

from raycompile.inductor.background import checkpoints, eager, obstacles, pending
from raycompile.inductor.background.late_guards import LateGuards
from raycompile.inductor.background.swap import Swap, without_function_modes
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
        self._forward = eager.build(graph, inputs)  # Inductor's first passes are about to change the graph.
        self._dispatch: Dispatch | None = None
        if obstacles.may_be_replayed(graph):
            checkpoints.replayed_frames.add(CompileContext.current_compile_id().frame_id)

    def compile_all(self, tasks: Sequence[Task]) -> list[Compiled]:
        """The functions may be called only after the swap."""
        dispatch, self._dispatch = Dispatch(self._compilation, tasks), None
        try:
            dispatch.send()
            if not dispatch.has(Stage.SENT) or dispatch.has(Stage.FOR_HERE):
                return dispatch.finish()
            if reason := obstacles.find(self._graph, self._inputs, self._forward):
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
        run_eagerly = functools.partial(_run_eagerly, self._forward) if self._forward else compiled
        switch = Switch(run_eagerly, compiled, swap)

        def run(*inputs: object) -> Sequence[object]:
            return switch.choose(inputs)(*inputs)

        if swap is not None:
            pending.add(swap, run)
        return run


def _run_eagerly(forward: Compiled, *inputs: object) -> Sequence[object]:
    with without_function_modes():
        return forward(*inputs)
