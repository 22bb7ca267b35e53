"""Compiles a backward graph in a fork, beside its forward graph.

The backward graph is compiled for the strides that the forward graph saves, which only lowering decides. A
first fork starts at once on a guess: the strides that were traced, or channels-last around convolutions. If
lowering chooses others, a second fork replaces it.

A fork's code is used only through Inductor's cache, so only for the very graph that AOTAutograd comes to.
"""

import functools
import os
import signal
from collections.abc import Callable, Container
from multiprocessing import Pipe
from types import SimpleNamespace
from typing import Any

import torch
from torch._guards import TracingContext
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import lowerings
from torch._prims_common import make_channels_last_strides_for
from torch.fx import GraphModule, Node

Strides = tuple[int, ...] | None
"""None tells AOTAutograd that the strides are those that it traced."""


class _SkipForward(BaseException):
    """Ends the forward graph's compile in the fork, with the strides of its outputs."""


class BackwardFork:
    """For one job. The fork gets a copy, and the same methods are called in both processes."""

    def __init__(self) -> None:
        self._pid: int | None = None
        """It is 0 within the fork."""

        self._guess: list[Strides] | None = None
        """The strides that the fork has assumed, until lowering has had its say."""

        self._lowerings_at_fork = 0
        """How many operators Inductor had a lowering for when the guess was made."""

        self._confirmed, self._confirm = Pipe(duplex=False)

    @property
    def is_this_process(self) -> bool:
        return self._pid == 0

    def compile_forward(self, graph: GraphModule, compile_it: Callable[[], Any]) -> Any:
        try:
            if (guess := _likely_strides(graph)) is not None:
                self._guess, self._lowerings_at_fork = guess, len(lowerings)
                self._start(guess)
            return compile_it()
        except _SkipForward as skipped:
            TracingContext.get().output_strides.extend(skipped.args)
            return functools.partial(lambda _: None)

    def before_forward_codegen(self, outputs: list[Any]) -> None:
        """In the parent: confirm the fork's guess, or else start a fork on the strides of ``outputs``."""
        strides = list(map(_lowered_strides, outputs))
        guess, self._guess = self._guess, None
        saved = TracingContext.get().fw_metadata.tensors_saved_for_backwards_slice
        holds = guess and all(a in (None, b) for a, b in zip(strides[saved], guess[saved], strict=True))
        # An operator with no lowering gets one at its first use, which differs in a backward graph.
        if holds and len(lowerings) == self._lowerings_at_fork:
            self._confirm.send(None)
        else:
            self.kill()
            self._start(strides)

    def before_backward_codegen(self) -> None:
        """In the fork: wait until the guess is confirmed, so that a wrong one has no kernel built."""
        if self._guess is not None:
            self._confirm.close()
            self._confirmed.recv()
            self._guess = None

    def join(self) -> None:
        if self._guess is not None and self._pid:  # The forward graph needed no code.
            self._confirm.send(None)
        if self._pid:
            os.waitpid(self._pid, 0)
            self._pid = None

    def kill(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self.join()

    def _start(self, strides: list[Strides]) -> None:
        self._pid = os.fork()
        if self.is_this_process:
            raise _SkipForward(*strides)


def _likely_strides(graph: GraphModule) -> list[Strides] | None:
    """None if sizes are symbolic, since lowering may add guards that the backward graph depends on."""
    if any(isinstance(it.meta.get("val"), torch.SymInt) for it in graph.graph.find_nodes(op="placeholder")):
        return None
    images: Container[Node] = ()
    if GraphLowering.decide_layout_opt(graph, is_inference=False):
        images = GraphLowering.find_nodes_prefer_channels_last(SimpleNamespace(module=graph))

    def likely(output: Any) -> Strides:
        value: Any = output.meta.get("val") if isinstance(output, Node) else None
        traced = _fixed_strides(value)
        if traced is None or len(traced) != 4 or output not in images:
            return traced
        # An input that fits both layouts, such as a 1 x 1 filter, is not copied.
        is_kept = output.op == "placeholder" and value.is_contiguous(memory_format=torch.channels_last)
        return traced if is_kept else make_channels_last_strides_for(value.shape)

    return list(map(likely, graph.graph.output_node().args[0]))


def _fixed_strides(value: object) -> Strides:
    strides = value.stride() if isinstance(value, torch.Tensor) else None
    return strides if strides is not None and all(isinstance(it, int) for it in strides) else None


def _lowered_strides(output: Any) -> Strides:
    try:
        return tuple(map(int, output.get_layout().stride))
    except (AttributeError, NotImplementedError, TypeError):  # No tensor, or symbolic.
        return None
