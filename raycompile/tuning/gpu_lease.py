"""Lends a GPU of this process to a tuning actor while a graph compiles, and takes it back afterwards."""

import contextlib
import os
import pickle
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, wait
from dataclasses import replace
from typing import Protocol, TypeVar

import torch
from torch._inductor import config

from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.jobs.questions import Question, Reclaim, RequestTuner
from raycompile.jobs.toolchain import Toolchain
from raycompile.jobs.trial import Gpu
from raycompile.kernels import triton_jobs
from raycompile.report import activity
from raycompile.torch_api import torch_flags
from raycompile.tuning import tuning_keys

_CONTEXT_BYTES = 3 * 2**29  # A second CUDA context, with its libraries and Inductor's buffer for flushing L2.
_MOST_IN_FLIGHT = 4
_RECLAIM_S = 20.0

_Answer = TypeVar("_Answer")

_other_threads_work: set[Future[None]] = set()


class AbandonedError(Exception):
    """The compile has ended without needing this decision."""


def hold_timings_until(work: Future[None]) -> None:
    """Another thread of this process is using the GPU. No timing starts until it is done."""
    _other_threads_work.add(work)
    work.add_done_callback(_other_threads_work.discard)


def wait_for_other_threads() -> None:
    for work in list(_other_threads_work):
        # `wait` would not wake for work that is cancelled in its queue.
        with activity.waiting("another thread's use of the GPU"), contextlib.suppress(CancelledError):
            work.exception()


def _describe(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    # An index may mean another GPU in another process. Any other name is passed on as it is.
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = names[index].strip() if index < len(names) else ""
    by_uuid = f"{'MIG' if ' MIG ' in properties.name else 'GPU'}-{properties.uuid}"
    return Gpu(properties.name, name if name and not name.isdecimal() else by_uuid)


def _toolchain() -> Toolchain:
    return replace(triton_jobs.toolchain(), kind="tuning")


def advance_notice() -> RequestTuner:
    """The request that has the current GPU's tuning actor import torch. It does not touch the GPU yet."""
    return RequestTuner(_toolchain(), _describe(torch.cuda.current_device()), may_use_gpu=False)


class Asker(Protocol):
    """How urgent the decision is that asks for a timing. Both can change while it waits."""

    is_awaited: bool
    is_speculative: bool


class GpuLease:
    """The loan of one GPU. It is made on the compiling thread, and decisions use it from their threads."""

    def __init__(self, compilation: Compilation, index: int) -> None:
        wait_for_other_threads()
        # Work in flight would disturb timings. And if it is a collective, this rank is about to stop until
        # its peers join in, so it must not first claim a decision that they would wait for.
        torch.cuda.synchronize(index)
        gpu = _describe(index)
        has_room = torch.cuda.mem_get_info(index)[0] >= _CONTEXT_BYTES
        self.tuner_request = RequestTuner(
            _toolchain(), gpu if has_room else replace(gpu, name=""), may_use_gpu=True
        )
        self.environment_key = tuning_keys.timing_environment(index)
        self.conditions = pickle.dumps(torch_flags.read())
        self.timeout_s = min(
            compilation.settings.compile_timeout_s, config.max_autotune_subproc_result_timeout_seconds
        )
        self.client = compilation.builds.client
        self._changed = threading.Condition()
        self._in_flight: Counter[str] = Counter()
        self._borrowing = self._holds = 0
        self._has_lent = self.is_closed = False

    def ask(
        self, question: Question[_Answer], target: str, may_borrow: bool, decision: Asker
    ) -> Future[_Answer]:
        """Ask for work on a GPU, once that is free to be used.

        Only a few questions to each ``target`` are in flight, so an awaited decision can go past the rest.
        """

        def may_go() -> bool:
            has_room = decision.is_awaited or self._in_flight[target] < (
                1 if decision.is_speculative else _MOST_IN_FLIGHT
            )
            return self.is_closed or (has_room and not (may_borrow and self._holds))

        def on_answer(_answer: Future[_Answer]) -> None:
            with self._changed:
                self._in_flight[target] -= 1
                self._borrowing -= may_borrow
                self._changed.notify_all()

        with self._changed:
            self._changed.wait_for(may_go)
            if self.is_closed:
                raise AbandonedError
            self._in_flight[target] += 1
            self._borrowing += may_borrow
            self._has_lent |= may_borrow
            answer = self.client.call(question)
        answer.add_done_callback(on_answer)
        return answer

    def wake_decisions(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The GPU is this process's own again, for a while."""
        with self._changed:
            self._holds += 1
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._borrowing)
            yield
        finally:
            with self._changed:
                self._holds -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Returns once the GPU's memory is back."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()
        if self._has_lent:
            with activity.waiting("the GPU to be given back"):
                wait([self.client.call(Reclaim())], _RECLAIM_S)


class _Leases(FeatureState):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)
        self.by_gpu: dict[int, GpuLease] = {}

    def close(self) -> None:
        while self.by_gpu:
            self.by_gpu.popitem()[1].close()


def _leases(compilation: Compilation) -> dict[int, GpuLease]:
    """A process has one loan of a GPU at a time, which lasts until all of the graph's pieces are done."""
    return (compilation.outermost_graph or compilation).state(_Leases).by_gpu


def for_gpu(compilation: Compilation, index: int | None) -> GpuLease | None:
    """The lease on the GPU with this index, or None if no tuning actor may be used now."""
    if not compilation.is_compiling_a_graph or compilation.is_timing or compilation.is_serial:
        return None
    if torch.version.hip or torch.cuda.is_current_stream_capturing():
        return None
    index = torch.cuda.current_device() if index is None else index
    if index not in (leases := _leases(compilation)):
        leases[index] = GpuLease(compilation, index)
    return leases[index]


@contextlib.contextmanager
def paused(compilation: Compilation) -> Iterator[None]:
    """For a timing in this process. No actor borrows its GPUs meanwhile."""
    wait_for_other_threads()
    with contextlib.ExitStack() as stack:
        for lease in list(_leases(compilation).values()):
            stack.enter_context(lease.paused())
        stack.callback(setattr, compilation, "is_timing", compilation.is_timing)
        compilation.is_timing = True
        yield
