"""Chooses, for each call, between Dynamo's graph and its compiled code."""

from collections.abc import Sequence

import torch
from torch._guards import CompileContext

from raycompile.background import checkpoints, pending
from raycompile.background.swap import Swap
from raycompile.report.counters import counters
from raycompile.torch_api.types import Compiled


class Switch:
    """A backward pass belongs to its own forward call, so a swap between the two needs no care.

    A graph that was compiled at once has a switch too, with no swap. Dynamo may hand it the repeat of a
    checkpointed call that another graph of its frame ran eagerly.
    """

    def __init__(self, eager: Compiled, code: Compiled | Swap) -> None:
        self._eager, self._code = eager, code
        self._frame = CompileContext.current_compile_id().frame_id
        self._has_run_compiled = False

    def choose(self, inputs: Sequence[object]) -> Compiled:
        if self._should_run_compiled(inputs):
            self._has_run_compiled = True
            return (self._code.compiled or self._eager) if isinstance(self._code, Swap) else self._code
        counters.add("eager_calls")
        return self._eager

    def _should_run_compiled(self, inputs: Sequence[object]) -> bool:
        choices, is_repeated = checkpoints.current() or ({}, False)
        if choices.get(self._frame) is False:
            return False
        if not isinstance(swap := self._code, Swap):
            return choices.setdefault(self._frame, True)
        if (
            not self._has_run_compiled
            and torch.cuda.is_initialized()
            and torch.cuda.is_current_stream_capturing()
        ):
            return choices.setdefault(self._frame, False) and swap.fits(inputs)  # A first launch may tune.
        if swap.is_pending:
            is_replayed = self._frame in checkpoints.replayed_frames
            if is_repeated or is_replayed or self._frame in choices or checkpoints.may_be_repeated_unseen():
                counters.add_reason("background_may_be_recomputed")
                swap.finish()
            else:
                pending.advance(swap)
        fits = swap.fits(inputs)
        choices.setdefault(self._frame, fits)
        return fits
