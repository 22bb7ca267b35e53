"""Decides, within the backend's call, whether a graph's compile can outlast that call."""

from collections.abc import Sequence

from torch._guards import CompileContext

from raycompile.background import checkpoints, eager, obstacles, pending
from raycompile.background.swap import Swap
from raycompile.background.switch import Switch
from raycompile.compilation.compilation import SERIAL
from raycompile.graph.call_context import CallContext, without_function_modes
from raycompile.graph.request import Request
from raycompile.link import ddp_parts
from raycompile.link.way import GraphCompile, Route
from raycompile.report import graph_rows, reasons
from raycompile.report.counters import FALLBACK, counters
from raycompile.torch_api.types import Compiled

_ONLY_NOT_STORED = FALLBACK + "graph_traces_user_code"


def compile_or_defer(call: CallContext, request: Request, route: Route) -> Compiled:
    """Returns what Dynamo is to call."""
    eager_function = eager.build(request.graph, request.inputs)  # Inductor's passes will change the graph.
    if obstacles.may_be_replayed(request.graph):
        checkpoints.replayed_frames.add(CompileContext.current_compile_id().frame_id)
    compile_ = GraphCompile(call, request, route, awaits_backward=True)
    if ddp_parts.is_being_compiled():
        message = "`background` is on, but the program waits for any graph that Dynamo splits for DDP."
        counters.warn_once("background under DDP", message)
    if compile_.is_split_by_dynamo:
        return compile_.finish()
    may_defer, compiled = compile_.is_all_with_actors or compile_.is_traced_here, None
    if may_defer and (reason := obstacles.find(request.graph, request.inputs, eager_function)):
        counters.add_reason(reason)
        may_defer = False
    if not may_defer:
        _warn_of_foreground(call, compile_)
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
        graph_rows.note_source(graph_rows.BACKGROUND)
    return run


def _warn_of_foreground(call: CallContext, compile_: GraphCompile) -> None:
    """Call this before the wait. A graph from a cache has no reason, and no wait."""
    found = [it for it in graph_rows.reasons_so_far() if it.startswith(FALLBACK) and it != _ONLY_NOT_STORED]
    found += [FALLBACK + it for it in (compile_.why_not_sent, call.compilation.is_serial and SERIAL) if it]
    for reason in found[:1]:
        message = f"`background` is on, but the program waits for {compile_.request.name}."
        counters.warn_once(f"background {reason}", f"{message} {reasons.sentence(reason)}")
