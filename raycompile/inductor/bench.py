"""One graph's use of tuning actors: its decisions, and the lending of its GPU."""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import config
from torch._inductor.codecache import torch_key

from raycompile.client import registry
from raycompile.inductor import triton_jobs
from raycompile.jobs.protocol import Place, Question, Reclaim
from raycompile.jobs.toolchain import Toolchain
from raycompile.jobs.trial import Gpu
from raycompile.report import activity
from raycompile.settings import Settings
from raycompile.workers import conditions

if TYPE_CHECKING:
    from raycompile.inductor.decision import Decision
    from raycompile.inductor.session import Session

_CONTEXT_BYTES = 3 * 2**29  # A second CUDA context, with its libraries and Inductor's buffer for flushing L2.
_WINDOW = 4
_RECLAIM_S = 20.0


class AbandonedError(Exception):
    """The compile has ended without needing this decision."""


def _describe(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    # An index may mean another GPU in another process. Any other name is passed on as it is.
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    name = names[index].strip() if index < len(names) else ""
    return Gpu(properties.name, name if name and not name.isdecimal() else f"GPU-{properties.uuid}")


def _toolchain() -> Toolchain:
    return replace(triton_jobs.toolchain(), kind="tuning")


def warm(session: "Session") -> None:
    """Have the tuning actor import torch. It does not touch the GPU yet."""
    if not torch.version.hip:
        place = Place(_toolchain(), _describe(torch.cuda.current_device()), may_use_gpu=False)
        client = registry.client_for(session.settings.address)
        session.unless_seen(lambda: client.call(place))


@functools.cache
def _driver_version() -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(r"\d+\.[\d.]+", Path("/proc/driver/nvidia/version").read_text())[:1]
    return []


def scope_of_results(index: int) -> str:
    """All that a timing depends on, apart from the candidates. The GPU's index is not part of it."""
    properties = torch.cuda.get_device_properties(index)
    gpu = (
        properties.name,
        properties.multi_processor_count,
        torch.version.cuda,
        torch.version.hip,
        _driver_version(),
        conditions.cudnn_version(),
    )
    may_keep = config.autotune_local_cache and not config.force_disable_caches
    tag = torch.compiler.config.cache_key_tag if may_keep else os.urandom(16)
    return triton_jobs.toolchain().key(gpu, torch_key(), conditions.read(), tag)


def key(scope: str, *content: object) -> str:
    return hashlib.sha256(repr((scope, content)).encode()).hexdigest()


class Bench:
    """Made on the compiling thread. Its decisions use it from theirs."""

    def __init__(self, settings: Settings, index: int) -> None:
        # Work in flight would disturb timings. And if it is a collective, this rank is about to stop until
        # its peers join in, so it must not first claim a decision that they would wait for.
        torch.cuda.synchronize(index)
        gpu = _describe(index)
        has_room = torch.cuda.mem_get_info(index)[0] >= _CONTEXT_BYTES
        self.place = Place(_toolchain(), gpu if has_room else replace(gpu, name=""), may_use_gpu=True)
        self.scope = scope_of_results(index)
        self.conditions = pickle.dumps(conditions.read())
        self.timeout_s = min(settings.compile_timeout_s, config.max_autotune_subproc_result_timeout_seconds)
        self.client = registry.client_for(settings.address)
        self.decisions: dict[str, Decision] = {}
        self._changed = threading.Condition()
        self._in_flight: Counter[str] = Counter()
        self._borrowing = self._holds = 0
        self._has_lent = self.is_closed = False

    def ask(self, question: Question, line: str, may_borrow: bool, decision: "Decision") -> Future[Any]:
        """Ask for work on a GPU, once that is free to be used.

        Each line has only a few questions in flight, so that an awaited decision can go past the rest.
        """

        def may_go() -> bool:
            has_room = decision.is_awaited or self._in_flight[line] < (
                1 if decision.is_speculative else _WINDOW
            )
            return self.is_closed or (has_room and not (may_borrow and self._holds))

        def on_answer(_answer: Future[Any]) -> None:
            with self._changed:
                self._in_flight[line] -= 1
                self._borrowing -= may_borrow
                self._changed.notify_all()

        with self._changed:
            self._changed.wait_for(may_go)
            if self.is_closed:
                raise AbandonedError
            self._in_flight[line] += 1
            self._borrowing += may_borrow
            self._has_lent |= may_borrow
            answer = self.client.call(question)
        answer.add_done_callback(on_answer)
        return answer

    def wake_decisions(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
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

    def finish_decisions(self) -> None:
        for decision in self.decisions.values():
            decision.hurry()
        wait(self.decisions.values())

    def close(self) -> None:
        """Returns once the GPU's memory is back."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()
        if self._has_lent:
            with activity.waiting("the GPU to be given back"):
                wait([self.client.call(Reclaim())], _RECLAIM_S)
