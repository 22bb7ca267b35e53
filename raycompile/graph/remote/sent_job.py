"""One graph job, from when it is sent until its result has come or it has come back undone."""

import ast
import contextlib
import json
import logging
import os
import pickle
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.cache_dir_utils import cache_dir

from raycompile.client import accounting
from raycompile.client.ticket import Build, BuildInProcessError, RejectedKernelError
from raycompile.compilation import context, untrusted_timings
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.futures import KernelFuture, PromotableFuture
from raycompile.errors import CompileTimeoutError, WorkerCrashError
from raycompile.graph import placement
from raycompile.graph.placement import CompileHereError
from raycompile.graph.remote import results
from raycompile.graph.remote.gpu_index import Renumbering
from raycompile.graph.remote.results import Asked, Awaited, CodeResult, Delivery, Kernel, Part, TraceResult
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import Finished, JobNotice, Priority, Progress, Requeued, Started
from raycompile.kernels import cpp_hooks, halved_blocks
from raycompile.report import graph_rows
from raycompile.report.counters import counters
from raycompile.tuning import answers, at_codegen

log = logging.getLogger(__name__)


class SentJob:
    """Only ``wake`` is called on another thread."""

    def __init__(
        self,
        compilation: Compilation,
        job: Job,
        estimated_s: float,
        to_own_gpu: Renumbering | None,
        wake: Callable[[], None],
        is_guess: bool = False,
    ) -> None:
        self._compilation, self._to_own_gpu, self._wake = compilation, to_own_gpu, wake
        self.job, self.estimated_s, self._is_guess = job, estimated_s, is_guess
        self.result: TraceResult | CodeResult | None = None

        self.is_trusted = True
        """False if the result rests on a timing that is unfit to keep."""
        self.is_started = False
        self._finished: Finished | None = None
        self._reported: deque[bytes] = deque()
        self._kernels: dict[Kernel, bool] = {}
        """Each that the actor has reported, and whether it has been started."""
        self._kernel_work: list[PromotableFuture] = []
        self._unanswered: dict[str, answers.Timing] = {}
        self._awaited: set[str] = set()
        self.build = self._send(job)

    @property
    def has_its_kernels(self) -> bool:
        """Whether loading the result would wait for no build and no tuning."""
        return all(work.done() for work in self._kernel_work)

    def follow(self, starts_kernels: bool) -> None:
        """Do this process's part for what the actor has reported. Raises CompileHereError if it is undone."""
        try:
            if self._has_waited_in_vain():
                self.cancel()
                self._reported.clear()
                self.build, self.is_started = self._send(self.job), False
                counters.add("retries")
            if self.result is None and self.build.done():
                self._take_result()
            while self._reported and self.result is None:
                self._take_part(pickle.loads(self._reported.popleft()))
            self._answer()
        except Exception as error:
            raise self._explain(error) from None
        if starts_kernels:
            self._start_kernels()

    def peek(self) -> TraceResult | CodeResult | None:
        """The result, if it has come, without taking it in."""
        has_come = self.build.done() and not self.build.cancelled() and self.build.exception() is None
        return self._delivery().result if has_come else None

    def hand_over(
        self, compilation: Compilation, job: Job, estimated_s: float, wake: Callable[[], None]
    ) -> None:
        """To a piece that was about to send ``job``, which has this one's key."""
        self._compilation, self.job, self.estimated_s, self._wake = compilation, job, estimated_s, wake
        compilation.builds.track(self.build)
        self._wake_after([self.build])

    def promote(self) -> None:
        """The client gives an awaited job back if no actor starts it."""
        self._compilation.builds.promote([self.build])
        for work in self._kernel_work if self.result is not None else ():
            work.promote()

    def cancel(self) -> None:
        self._compilation.builds.cancel([self.build])
        shutil.rmtree(self.build.request.destination.folder, ignore_errors=True)

    def _send(self, job: Job) -> Build:
        folder, builds = (
            os.path.join(cache_dir(), "raycompile-graphs", uuid.uuid4().hex),
            self._compilation.builds,
        )
        request = builds.request(job, Destination(folder, ((results.FILE,) * 2,)), Priority.NEEDED, False)
        waiting_s = placement.seconds_to_wait_for_an_actor(self.estimated_s)
        build = builds.send(
            replace(request, worth_waiting_s=waiting_s, on_notice=self._on_notice, is_guess=self._is_guess)
        )
        self._wake_after([build])
        return build

    def _wake_after(self, futures: Iterable[Future[Any]]) -> None:
        for future in futures:
            future.add_done_callback(lambda _, wake=self._wake: wake())  # type: ignore[misc]

    def _on_notice(self, notice: JobNotice) -> None:
        if isinstance(notice, Progress):
            self._reported.extend(notice.parts)
        elif isinstance(notice, Finished):
            self._finished = notice
        elif isinstance(notice, Started | Requeued):
            self.is_started = isinstance(notice, Started)
        self._wake()

    def _has_waited_in_vain(self) -> bool:
        """Whether it timed out on an unread question. In the background, only calls of the model read."""
        if not (self._reported and self.build.done()) or self.build.cancelled():
            return False
        is_late = isinstance(self.build.exception(), CompileTimeoutError)
        return is_late and isinstance(pickle.loads(self._reported[-1]), Awaited)

    def _take_part(self, part: Part) -> None:
        if isinstance(part, Kernel):
            self._kernels.setdefault(part, False)
        elif isinstance(part, Asked):
            self._unanswered[part.name] = timing = answers.start(self._compilation, *part, self._localize)
            self._wake_after(timing.work)
        else:
            self._awaited.add(part.name)

    def _answer(self) -> None:
        for name, timing in list(self._unanswered.items()):
            if (answer := timing.poll(is_awaited=name in self._awaited)) is not None:
                self._compilation.builds.client.answer(self.build, name, json.dumps(answer).encode())
                del self._unanswered[name]

    def _take_result(self) -> None:
        self.build.result()
        delivery = self._delivery()
        self.cancel()
        self.result, self.is_trusted, self._unanswered = delivery.result, delivery.is_trusted, {}
        is_from_store = self._finished is not None and self._finished.from_store
        graph_rows.note_source(graph_rows.STORE if is_from_store else graph_rows.ACTORS)
        if self._is_guess and self._finished is not None:
            accounting.count(self.job, self._finished)
        if not self.is_trusted:
            untrusted_timings.note_use()
        for kernel in self.result.kernels if isinstance(self.result, CodeResult) else ():
            self._kernels.setdefault(kernel, False)
        for output in delivery.output:
            output.show()

    def _delivery(self) -> Delivery:
        return pickle.loads(Path(self.build.request.destination.folder, results.FILE).read_bytes())  # type: ignore[no-any-return]

    def _localize(self, source: str) -> str:
        return self._to_own_gpu.text(source) if self._to_own_gpu else source

    def _start_kernels(self) -> None:
        halved_blocks.start_for_those_built()
        for kernel in [it for it, is_started in self._kernels.items() if not is_started]:
            self._kernels[kernel] = True
            with context.entered(self._compilation):
                if (work := self._start_kernel(kernel)) is not None:
                    self._kernel_work.append(work)
                    self._wake_after([work])

    def _start_kernel(self, kernel: Kernel) -> PromotableFuture | None:
        if kernel.call.startswith(cpp_hooks.KERNEL_CALL):
            before = set(self._compilation.builds.pending_kernels())
            cpp_hooks.start_ahead(kernel.name, kernel.call)
            return KernelFuture(
                self._compilation, None, [*{*self._compilation.builds.pending_kernels()} - before]
            )
        if not kernel.call.startswith("async_compile.triton("):
            return None
        inputs = kernel.inputs and kernel.inputs._replace(source=self._localize(kernel.inputs.source))
        try:
            arguments = ast.parse(kernel.call, mode="eval").body.args  # type: ignore[attr-defined]
            name, source = map(ast.literal_eval, arguments)
            with at_codegen.searching(lambda: inputs) if inputs else contextlib.nullcontext():
                work = getattr(AsyncCompile().triton(name, self._localize(source)), "future", None)
        except Exception:  # Inductor repeats this step, and raises the error itself.
            log.debug("cannot start %s ahead", kernel.name, exc_info=True)
            return None
        return work if isinstance(work, PromotableFuture) else None

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, BuildInProcessError):
            return CompileHereError(error.reason)
        if isinstance(error, RejectedKernelError):
            return CompileHereError(error.outcome.error_type, str(error))
        if not isinstance(error, WorkerCrashError | CompileTimeoutError):
            return CompileHereError("graph_failed_on_actor", repr(error))
        if isinstance(error, WorkerCrashError) and not self._compilation.settings.fallback:
            return error
        reason = "worker_crashed" if isinstance(error, WorkerCrashError) else "worker_timed_out"
        counters.warn_once(f"graph {reason}", f"compiling a graph in this process. {error}")
        return CompileHereError(reason)
