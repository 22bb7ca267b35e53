"""Chooses the cuts. They depend on the graph and the settings alone, so every rank and run gets the same."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from raycompile.inductor.pieces import costs, modes, repeats, safety, split
from raycompile.inductor.pieces.flow import Flow, LeaveWholeError, value_of
from raycompile.inductor.pieces.keys import Keys
from raycompile.inductor.pieces.split import Segment
from raycompile.report import activity

FEWEST_STEPS_SAVED = 250
"""Several seconds of compiling. Each further distinct piece costs about a second."""

# For ``on``, a stretch without repeats gives up to this many pieces, which have at least this many steps.
_MOST_PARTS = 8
_SMALLEST_PART = 3
_SMALLEST_PART_BESIDE_REPEATS = 48

_SHORTEST_LAYER = 2


@dataclass(frozen=True)
class Policy:
    cuts_always: bool
    """``pieces="on"``: one layer to a piece whatever that costs a step, and cuts without repeats too."""

    uses_cuda_graphs: bool = False

    ddp_bucket_bytes: int = 0
    """Under DDP, gradients are to leave in buckets of about this size while the backward pass goes on."""


@dataclass(frozen=True)
class Plan:
    flow: Flow
    segments: list[Segment]

    pieces: list[int]
    """For each segment, the number of its piece. They count up from 0, in the order of their first use."""


def make(module: GraphModule, example_inputs: Sequence[object], policy: Policy) -> Plan:
    """Raises LeaveWholeError if the graph is better left whole. It does not change the graph."""
    flow = Flow(module, example_inputs)
    if costs.size_of(flow.steps) < (2 * _SHORTEST_LAYER if policy.cuts_always else FEWEST_STEPS_SAVED):
        raise LeaveWholeError("small_graph")
    with activity.step("cutting into pieces"):
        return _Planner(flow, policy).plan()


class _Planner:
    def __init__(self, flow: Flow, policy: Policy) -> None:
        self._flow, self._policy = flow, policy
        self._modes = modes.at_each_cut(flow)
        self._is_legal = safety.legal_cuts(flow, self._modes)
        self._keys = Keys(flow)
        self._why_whole = "no_repeats"

        changes = [0] * (len(flow.steps) + 2)
        for step in flow.steps:
            if cuts := flow.crossed_by(step):
                changes[cuts.start] += (size := costs.bytes_of(value_of(step)) + 1)
                changes[cuts.stop] -= size
        self._crossing_bytes = list(itertools.accumulate(changes))

    def plan(self) -> Plan:
        end = len(self._flow.steps)
        cuts = {0, end}
        for layer_cuts in self._layer_cuts(0, end):
            cuts.update(layer_cuts if self._policy.cuts_always else self._grouped(layer_cuts))
        if self._policy.cuts_always:
            cuts.update(self._cuts_without_repeats(sorted(cuts)))
        segments = self._segments(sorted(cuts))
        numbers: dict[object, int] = {}
        pieces = [numbers.setdefault(self._keys.of_segment(it), len(numbers)) for it in segments]
        if len(segments) < 2:
            raise LeaveWholeError("no_safe_cut" if self._policy.cuts_always else self._why_whole)
        distinct = dict(zip(pieces, segments, strict=True)).values()
        saved = costs.size_of(self._flow.steps) - sum(map(self._size, distinct))
        if not self._policy.cuts_always and saved < FEWEST_STEPS_SAVED:
            raise LeaveWholeError("too_few_repeats")
        return Plan(self._flow, segments, pieces)

    def _segments(self, cuts: Sequence[int]) -> list[Segment]:
        return [split.segment(self._flow, self._modes, *bounds) for bounds in itertools.pairwise(cuts)]

    def _size(self, segment: Segment) -> int:
        return costs.size_of(self._flow.steps[segment.start : segment.end])

    def _layer_cuts(self, start: int, end: int) -> Iterator[list[int]]:
        """For each run of repeats, the cuts between its layers and at its ends."""
        stretches = [(start, end)]
        while stretches:
            start, end = stretches.pop()
            if (run := repeats.longest_run(self._keys.tokens, start, end, _SHORTEST_LAYER)) is None:
                continue
            # Where in a layer to cut: where the least crosses, and then where the most layers come out.
            firsts = range(run.start, min(run.start + run.period, run.end - 2 * run.period + 1))
            options = [
                (self._crossing_bytes[first + run.period], -len(cuts), cuts)
                for first in firsts
                if len(cuts := [it for it in range(first, run.end + 1, run.period) if self._is_legal[it]]) > 2
            ]
            if options:
                yield (cuts := min(options)[2])
                stretches += [(start, cuts[0]), (cuts[-1], end)]
            else:
                self._why_whole = "no_safe_cut"
                stretches += [(start, run.start), (run.end, end)]

    def _grouped(self, layer_cuts: list[int]) -> Iterator[int]:
        """The cuts that pay. A layer that is unlike its neighbours stays with the steps around the run."""
        for _, group in itertools.groupby(self._segments(layer_cuts), self._keys.of_segment):
            if len(layers := list(group)) < 2:
                continue
            if costs.has_convolution(self._flow.steps[layers[0].start : layers[0].end]):
                self._why_whole = "convolutions"
            elif len(layers) < 2 * (count := self._layers_per_piece(layers[0])):
                self._why_whole = "step_would_slow"
            else:
                # The layers that are left over cannot pay for a cut, so they stay with the steps after them.
                yield layers[0].start
                yield from (layer.end for layer in layers[count - 1 :: count])

    def _layers_per_piece(self, layer: Segment) -> int:
        count = costs.layers_per_piece(self._flow, layer, self._policy.uses_cuda_graphs)
        if self._policy.ddp_bucket_bytes:  # Dynamo would cut at each bucket, so such cuts cost nothing more.
            weights = costs.bytes_of([value_of(node) for node in layer.inputs if split.is_static(node)])
            count = min(count, max(1, self._policy.ddp_bucket_bytes // max(weights, 1)))
        return count

    def _cuts_without_repeats(self, cuts: list[int]) -> Iterator[int]:
        """Splits each stretch that occurs once into parts of about equal length, where little crosses."""
        segments = self._segments(cuts)
        keys = list(map(self._keys.of_segment, segments))
        smallest = _SMALLEST_PART if len(segments) == 1 else _SMALLEST_PART_BESIDE_REPEATS
        for segment in (it for it, key in zip(segments, keys, strict=True) if keys.count(key) == 1):
            length = segment.end - segment.start
            part = length // max(1, min(_MOST_PARTS, length // smallest))
            for middle in range(segment.start + part, segment.end - part + 1, part):
                near = range(middle - part // 3, middle + part // 3 + 1)
                if legal := [cut for cut in near if self._is_legal[cut]]:
                    yield min(legal, key=self._crossing_bytes.__getitem__)
