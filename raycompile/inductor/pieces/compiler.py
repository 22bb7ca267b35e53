"""Compiles a graph piece by piece, if it can be cut, and otherwise whole."""

import logging
from collections.abc import Sequence

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch.fx import GraphModule

from raycompile.errors import RaycompileError
from raycompile.inductor.core.tasks import CompileAll, Compiled, CompileOne, Task, graph_name, one_by_one
from raycompile.inductor.core.traits import is_from_dynamo, runs_collectives
from raycompile.inductor.graphs import registered
from raycompile.inductor.pieces import plan, split
from raycompile.inductor.pieces.flow import LeaveWholeError
from raycompile.inductor.pieces.plan import Plan, Policy
from raycompile.inductor.pieces.stitch import stitch
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.settings import Settings

log = logging.getLogger(__name__)

PLAN = "_raycompile_plan"
"""An attribute of a graph whose plan was made before the backend was called."""


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[object],
    compile_one: CompileOne,
    settings: Settings,
    compile_all: CompileAll = one_by_one,
) -> Compiled:
    """Call this with Inductor's options in force."""
    try:
        made = vars(graph).pop(PLAN, None) or make_plan(graph, inputs, settings)
        return _compile_pieces(made, compile_one, compile_all)
    except LeaveWholeError as error:
        reason, cause = error.reason, str(error)
    # An error of the user's own is raised from here, as stock raises it. Dynamo may also start over.
    (compiled,) = compile_all([Task.whole(graph, inputs, compile_one)])
    log.debug("compiled a graph whole: %s", cause)
    counters.add_whole_graph(reason)
    if reason == "piece_failed":
        counters.add_reason(reason)
        counters.warn_once(reason, f"compiled a graph whole, because {cause}")
    return compiled


def make_plan(
    graph: GraphModule, inputs: Sequence[object], settings: Settings, ddp_bucket_bytes: int = 0
) -> Plan:
    """Raises LeaveWholeError, and nothing else."""
    policy = Policy(settings.pieces == "on", config.triton.cudagraphs, ddp_bucket_bytes)
    if settings.pieces == "off":
        raise LeaveWholeError("pieces_is_off")
    try:
        _check_context(graph, policy)
        return plan.make(graph, inputs, policy)
    except LeaveWholeError:
        raise
    except Exception as error:
        log.debug("cannot plan pieces", exc_info=True)
        raise LeaveWholeError("not_understood", repr(error)) from None


def _check_context(graph: GraphModule, policy: Policy) -> None:
    if (context := TracingContext.try_get()) is None or not is_from_dynamo(graph):
        raise LeaveWholeError("not_from_dynamo")
    if context.fakify_first_call:
        raise LeaveWholeError("split_for_ddp")
    needs_whole = (
        config.freezing
        or config.cpp_wrapper
        or config.fx_wrapper
        or (config.triton.cudagraphs and not config.triton.cudagraph_trees)
        or functorch_config.bundled_autograd_cache
        or hasattr(graph, "saved_tensors_hooks_pack_0")
    )
    # These work on a piece too, but were chosen for what they do to the whole.
    is_better_whole = (
        functorch_config.activation_memory_budget != 1 or runs_collectives() or registered.in_options()
    )
    if needs_whole or (is_better_whole and not policy.cuts_always):
        raise LeaveWholeError("option_needs_whole_graph")


def _compile_pieces(made: Plan, compile_one: CompileOne, compile_all: CompileAll) -> Compiled:
    try:
        compiled = compile_all([_task(made, number, compile_one) for number in sorted(set(made.pieces))])
        stitched = stitch(
            made.flow, list(zip(made.segments, map(compiled.__getitem__, made.pieces), strict=True))
        )
    except Exception as error:
        if isinstance(getattr(error, "inner_exception", error), (RestartAnalysis, RaycompileError)):
            raise
        log.debug("cannot compile a piece", exc_info=True)
        first_line = str(error).strip().partition("\n")[0]
        raise LeaveWholeError(
            "piece_failed", f"a piece failed with {type(error).__name__}: {first_line}"
        ) from None
    counters.add("pieces_compiled", len(compiled))
    counters.add("pieces_reused", len(made.segments) - len(compiled))
    return stitched


def _task(made: Plan, number: int, compile_one: CompileOne) -> Task:
    """Each piece gets a tracing context of its own.

    A backward graph is compiled later, and reads from that context which saved tensors it may overwrite. With
    another piece's answer it would give wrong gradients. The fake mode is shared, so guards reach Dynamo.
    """
    segment, outer = made.segments[made.pieces.index(number)], TracingContext.get()
    with outer.fake_mode, torch.inference_mode(False):
        inputs = split.example_inputs(made.flow, segment)
    graph = split.extract(made.flow, segment)
    step = f"piece {number + 1}: {segment.end - segment.start} nodes, used {made.pieces.count(number)}x"

    def compile_piece(inputs: Sequence[object]) -> Compiled:
        own = TracingContext(outer.fake_mode)
        own.tensor_to_context = outer.tensor_to_context
        with activity.step(step), tracing(own):
            return compile_one(graph, inputs)

    return Task(f"{graph_name()}, piece {number + 1}", graph, inputs, compile_piece)
