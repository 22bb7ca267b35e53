"""Chooses the cuts. They depend on the graph and the settings alone, so every rank and run gets the same."""

import bisect
import itertools
import logging
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch._functorch import config as functorch_config
from torch._guards import TracingContext
from torch._inductor import config
from torch.fx import GraphModule

from raycompile.cut import costs, modes, repeats, safety, split
from raycompile.cut.flow import Flow, LeaveWholeError, value_of, with_subgraphs
from raycompile.cut.keys import Keys
from raycompile.cut.split import Segment, Splitter
from raycompile.cut.writes import Writes
from raycompile.graph.caching import registered
from raycompile.graph.request import compile_effort
from raycompile.report import activity
from raycompile.settings import Settings
from raycompile.torch_api.traits import is_from_dynamo, runs_collectives

log = logging.getLogger(__name__)

# In units of ``compile_effort``, of which stock does about 70 a second for inference and 20 for training.
LEAST_EFFORT = 250
_LEAST_SAVED_BY_A_RUN = 60
_SMALLEST_PART = 100
_MOST_PARTS = 12
_MANY_CUTS = 7
_SMALLEST_HEAD = 6

# For ``on``, in steps.
_SMALLEST_PART_IF_ALWAYS_CUT = 3
_SMALLEST_PART_BESIDE_REPEATS = 48
_MOST_PARTS_IF_ALWAYS_CUT = 8

_SHORTEST_LAYER = 2
_ABOUT_EQUAL = 1.1


@dataclass(frozen=True)
class Policy:
    cuts_always: bool
    """``pieces="on"``: one layer to a piece whatever that costs a step, and cuts in small graphs too."""

    uses_cuda_graphs: bool = False

    ddp_bucket_bytes: int = 0
    """Under DDP, gradients are to leave in buckets of about this size while the backward pass goes on."""

    is_unfinished: bool = False
    """Dynamo is still tracing the graph, so its end falls anywhere in a layer."""


@dataclass(frozen=True)
class Plan:
    flow: Flow
    policy: Policy
    segments: list[Segment]

    keys: list[Hashable]
    """One for each segment. Segments with equal keys are uses of one piece."""

    _planner: "_Planner"

    @property
    def pieces(self) -> list[int]:
        """For each segment, the number of its piece. They count from 0, in the order of first use."""
        numbers: dict[Hashable, int] = {}
        return [numbers.setdefault(key, len(numbers)) for key in self.keys]

    def without(self, cuts: Collection[int]) -> "Plan":
        """With the pieces around these cuts merged. Raises LeaveWholeError if no cut is left."""
        return self._planner.with_cuts({it.start for it in self.segments} - set(cuts), "no_safe_cut")


def make(
    graph: GraphModule,
    inputs: Sequence[object],
    settings: Settings,
    ddp_bucket_bytes: int = 0,
    is_unfinished: bool = False,
) -> Plan:
    """Raises LeaveWholeError, and nothing else. Call it with Inductor's options in force."""
    policy = Policy(settings.pieces == "on", config.triton.cudagraphs, ddp_bucket_bytes, is_unfinished)
    if settings.pieces == "off":
        raise LeaveWholeError("pieces_is_off")
    try:
        _check_context(graph, policy)
        steps = (
            inner for it in graph.graph.nodes if it.op.startswith("call_") for inner in with_subgraphs(it)
        )
        if compile_effort(steps) < (2 * _SHORTEST_LAYER if policy.cuts_always else LEAST_EFFORT):
            raise LeaveWholeError("small_graph")
        with activity.step("cutting into pieces"):
            return _Planner(Flow(graph, inputs), policy).plan()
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
        or getattr(config, "cudagraph_policy", None)
        or getattr(config, "align_random_eager", False)
        or "cudagraph_annotation" in graph.meta
        or functorch_config.bundled_autograd_cache
        or hasattr(graph, "saved_tensors_hooks_pack_0")
    )
    # These work on a piece too, but were chosen for what they do to the whole.
    is_better_whole = (
        functorch_config.activation_memory_budget != 1 or runs_collectives() or registered.in_options()
    )
    if needs_whole or (is_better_whole and not policy.cuts_always):
        raise LeaveWholeError("option_needs_whole_graph")


class _Planner:
    def __init__(self, flow: Flow, policy: Policy) -> None:
        self._flow, self._policy = flow, policy
        modes_at, writes = modes.at_each_cut(flow), Writes(flow)
        self._is_legal = safety.legal_cuts(flow, modes_at, writes)
        self.splitter, self.keys = Splitter(flow, modes_at, writes), Keys(flow)
        self._made: dict[tuple[int, int], Segment] = {}
        self._why_whole = "no_safe_cut"

        efforts = (compile_effort(with_subgraphs(step)) for step in flow.steps)
        self._effort_before = list(itertools.accumulate(efforts, initial=0))

        changes = [0] * (len(flow.steps) + 2)
        for step in flow.values:
            if cuts := flow.crossed_by(step):
                changes[cuts.start] += (size := costs.bytes_of(value_of(step)) + 1)
                changes[cuts.stop] -= size
        self._crossing_bytes = list(itertools.accumulate(changes))

    def plan(self) -> Plan:
        cuts = {0, len(self._flow.steps)}
        for layer_cuts in self._layer_cuts():
            cuts.update(layer_cuts if self._policy.cuts_always else self._grouped(layer_cuts))
        segments = self._segments(sorted(cuts))
        if self._policy.is_unfinished and len(segments) == 1:
            raise LeaveWholeError("small_graph", "too few layers have been traced")
        keys = list(map(self.keys.of_segment, segments))
        for segment in (it for it, key in zip(segments, keys, strict=True) if keys.count(key) == 1):
            cuts.update(self._cuts_into_parts(segment, is_alone=len(segments) == 1))
        return self.with_cuts(cuts, self._why_whole)

    def with_cuts(self, cuts: set[int], why_whole: str) -> Plan:
        if len(segments := self._segments(sorted({0, *cuts, len(self._flow.steps)}))) < 2:
            raise LeaveWholeError(why_whole)
        return Plan(self._flow, self._policy, segments, list(map(self.keys.of_segment, segments)), self)

    def _segments(self, cuts: Sequence[int]) -> list[Segment]:
        for bounds in (it for it in itertools.pairwise(cuts) if it not in self._made):
            self._made[bounds] = self.splitter.segment(*bounds)
        return [self._made[bounds] for bounds in itertools.pairwise(cuts)]

    def _effort(self, start: int, end: int) -> int:
        return self._effort_before[end] - self._effort_before[start]

    def _lost_bytes(self, cut: int) -> float:
        return costs.lost_bytes(self._flow, cut, self._crossing_bytes[cut])

    def _layer_cuts(self) -> Iterator[list[int]]:
        """For each run of repeats, the cuts between its layers and at its ends."""
        stretches = [(0, len(self._flow.steps))]
        while stretches:
            start, end = stretches.pop()
            if (run := repeats.longest_run(self.keys.tokens, start, end, _SHORTEST_LAYER)) is None:
                continue
            # Where in a layer to cut: where that costs the least, and then where the most layers come out.
            firsts = range(run.start, min(run.start + run.period, run.end - 2 * run.period + 1))
            options = [
                (
                    self._lost_bytes(first + run.period),
                    -len(cuts),
                    self._crossing_bytes[first + run.period],
                    cuts,
                )
                for first in firsts
                if len(cuts := [it for it in range(first, run.end + 1, run.period) if self._is_legal[it]]) > 2
            ]
            if options:
                least = min(options)[0]
                cheap = [it[1:] for it in options if it[0] <= _ABOUT_EQUAL * least + run.period]
                # In a finished model, the earliest place mostly gives the most layers.
                *_, cuts = cheap[0] if self._policy.is_unfinished else min(cheap)
                yield cuts
                stretches += [(start, cuts[0]), (cuts[-1], end)]
            else:
                stretches += [(start, run.start), (run.end, end)]

    def _grouped(self, layer_cuts: list[int]) -> Iterator[int]:
        """The cuts that pay. A layer that is unlike its neighbours stays with the steps around the run."""
        for _, group in itertools.groupby(self._segments(layer_cuts), self.keys.of_segment):
            if (
                len(layers := list(group)) < 2
                or self._effort(layers[0].end, layers[-1].end) < _LEAST_SAVED_BY_A_RUN
            ):
                continue
            if len(layers) >= 2 * (count := self._layers_per_piece(layers[1])):
                # The layers that are left over cannot pay for a cut, so they stay with the steps after them.
                yield layers[0].start
                yield from (layer.end for layer in layers[count - 1 :: count])
                # Among many cuts, one more costs nothing. The head is then compiled beside the last layer.
                is_among_many = len(layers) >= _MANY_CUTS * count
                if is_among_many and self._effort(layer_cuts[-1], len(self._flow.steps)) >= _SMALLEST_HEAD:
                    yield layer_cuts[-1]

    def _layers_per_piece(self, layer: Segment) -> int:
        """It does not depend on the model's depth."""
        needed = costs.stretches_a_cut(self._flow, layer.start, layer, self._policy.uses_cuda_graphs)
        count = math.ceil(min(max(needed, 1), 2**20))
        if self._policy.ddp_bucket_bytes:  # Dynamo would cut at each bucket, so such cuts cost nothing more.
            count = min(count, max(1, self._policy.ddp_bucket_bytes // max(weight_bytes(layer), 1)))
        return count

    def _cuts_into_parts(self, segment: Segment, is_alone: bool) -> list[int]:
        """Splits a stretch that occurs once into parts, which actors can compile side by side."""
        if self._policy.cuts_always:
            smallest = _SMALLEST_PART_IF_ALWAYS_CUT if is_alone else _SMALLEST_PART_BESIDE_REPEATS
            return self._even_cuts(
                segment, min(_MOST_PARTS_IF_ALWAYS_CUT, (segment.end - segment.start) // smallest)
            )
        parts = min(_MOST_PARTS, self._effort(segment.start, segment.end) // _SMALLEST_PART)
        if not (cuts := self._even_cuts(segment, parts)):
            return []
        shares = [
            costs.stretches_a_cut(self._flow, cut, segment, self._policy.uses_cuda_graphs) for cut in cuts
        ]
        affordable = 1 + int(len(cuts) / sum(shares))
        if self._policy.ddp_bucket_bytes:
            affordable = max(affordable, weight_bytes(segment) // self._policy.ddp_bucket_bytes)
        self._why_whole = "step_would_slow"
        return cuts if affordable >= parts else self._even_cuts(segment, affordable)

    def _even_cuts(self, segment: Segment, parts: int) -> list[int]:
        """Into parts of about equal effort, where that costs the least."""
        before, each = (
            self._effort_before[segment.start],
            self._effort(segment.start, segment.end) / max(parts, 1),
        )
        cuts = []
        for number in range(1, parts):
            ends = (before + (number + side) * each for side in (-1 / 3, 1 / 3))
            low, high = (bisect.bisect_left(self._effort_before, it) for it in ends)
            if legal := [
                it
                for it in range(max(low, segment.start + 1), min(high + 1, segment.end))
                if self._is_legal[it]
            ]:
                cuts.append(min(legal, key=self._lost_bytes))
        return cuts


def weight_bytes(segment: Segment) -> int:
    """Of the weights that DDP reduces a gradient for."""
    weights = (value_of(node) for node in segment.inputs if split.is_static(node))
    return costs.bytes_of([it for it in weights if it.requires_grad])
