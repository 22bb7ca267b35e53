"""Decides, within the backend's call, whether a graph's compile can outlast that call."""

from collections.abc import Sequence

from torch._guards import CompileContext

from raycompile.background import checkpoints, eager, obstacles, pending
from raycompile.background.swap import Swap
from raycompile.background.switch import Switch
from raycompile.graph.call_context import CallContext, without_function_modes
from raycompile.graph.request import Request
from raycompile.link.way import GraphCompile, Route
from raycompile.report.counters import counters
from raycompile.torch_api.types import Compiled


def compile_or_defer(call: CallContext, request: Request, route: Route) -> Compiled:
    """Returns what Dynamo is to call."""
    eager_function = eager.build(request.graph, request.inputs)  # Inductor's passes will change the graph.
    if obstacles.may_be_replayed(request.graph):
        checkpoints.replayed_frames.add(CompileContext.current_compile_id().frame_id)
    compile_ = GraphCompile(call, request, route, awaits_backward=True)
    if compile_.is_split_by_dynamo:
        return compile_.finish()
    may_defer, compiled = compile_.is_all_with_actors or compile_.is_traced_here, None
    if may_defer and (reason := obstacles.find(request.graph, request.inputs, eager_function)):
        counters.add_reason(reason)
        may_defer = False
    if eager_function is None:
        return compile_.finish()
    if may_defer and compile_.is_traced_here:  # The user's code runs within this call, as it does with stock.
        may_defer = (compiled := compile_.advance(waits=False)) is None

    def run_eagerly(*inputs: object) -> Sequence[object]:
        with without_function_modes():
            return eager_function(*inputs)

    code = Swap(call, compile_) if may_defer else compiled or compile_.finish()
    switch = Switch(run_eagerly, code)

    def run(*inputs: object) -> Sequence[object]:
        return switch.choose(inputs)(*inputs)

    if isinstance(code, Swap):
        pending.add(code, run)
    return run
