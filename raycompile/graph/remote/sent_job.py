"""One graph job, from when it is sent until its result has come or it has come back undone."""

import ast
import functools
import json
import logging
import os
import pickle
import shutil
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.cache_dir_utils import cache_dir

from raycompile.client.ticket import Build, BuildInProcessError, RejectedKernelError
from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.errors import CompileTimeoutError, WorkerCrashError
from raycompile.graph import placement
from raycompile.graph.placement import CompileHereError
from raycompile.graph.remote import graph_jobs, padding, results
from raycompile.graph.remote.gpu_index import Renumbering
from raycompile.graph.remote.results import CodeResult, Kernel, TraceResult
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import JobNotice, Priority, Progress, Requeued, Started
from raycompile.kernels import cpp_hooks
from raycompile.report.counters import counters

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
    ) -> None:
        self._compilation, self._to_own_gpu, self._wake = compilation, to_own_gpu, wake
        self.job, self.estimated_s = job, estimated_s
        self.result: TraceResult | CodeResult | None = None

        self.kernel_builds: list[Build] = []
        """Those that were started for the job's kernels."""

        self._kernels: dict[Kernel, bool] = {}
        """Each that the actor has reported, and whether it has been started."""

        self._paddings: dict[str, bool] = {}
        self._send(job)

    def follow(self, starts_kernels: bool) -> None:
        """Do this process's part for what the actor has reported. Raises CompileHereError if it is undone."""
        try:
            while self._reported and self._guesses_hold:
                kind, content = json.loads(self._reported.popleft())
                self._check_padding(*content) if kind == "padding" else self._note_kernel(Kernel(*content))
            if self.result is None and self._guesses_hold and self.build.done():
                self._take_result()
            if not self._guesses_hold:  # This ends, since each time the actor has one more answer.
                self.cancel()
                counters.add("retries")
                self._send(graph_jobs.with_paddings(self.job, self._paddings))
        except Exception as error:
            raise self._explain(error) from None
        if starts_kernels:
            self._start_kernels()

    def promote(self) -> None:
        """The client gives an awaited job back if no actor starts it."""
        self._compilation.builds.promote([self.build] if self.result is None else self.kernel_builds)

    def cancel(self) -> None:
        self._compilation.builds.cancel([self.build])
        shutil.rmtree(self.build.request.destination.folder, ignore_errors=True)

    def _send(self, job: Job) -> None:
        self._reported: deque[bytes] = deque()
        self.is_started, self._guesses_hold = False, True
        folder, builds = (
            os.path.join(cache_dir(), "raycompile-graphs", uuid.uuid4().hex),
            self._compilation.builds,
        )
        request = builds.request(job, Destination(folder, ((results.FILE,) * 2,)), Priority.NEEDED, False)
        waiting_s = placement.seconds_to_wait_for_an_actor(self.estimated_s)
        on_notice = functools.partial(self._on_notice, self._reported)
        self.build = builds.send(replace(request, worth_waiting_s=waiting_s, on_notice=on_notice))
        self.build.add_done_callback(lambda _: self._wake())

    def _on_notice(self, reported: deque[bytes], notice: JobNotice) -> None:
        if isinstance(notice, Progress):
            reported.extend(notice.parts)
        elif isinstance(notice, Started | Requeued):
            self.is_started = isinstance(notice, Started)
        self._wake()

    def _take_result(self) -> None:
        self.build.result()
        result = pickle.loads(Path(self.build.request.destination.folder, results.FILE).read_bytes())
        self.cancel()
        for matmul, pads in result.paddings.items() if isinstance(result, TraceResult) else ():
            self._check_padding(matmul, pads)
        for kernel in result.kernels if isinstance(result, CodeResult) else ():
            self._note_kernel(kernel)
        self.result = result if self._guesses_hold else None

    def _check_padding(self, matmul: str, pads: bool) -> None:
        if matmul not in self._paddings:
            self._paddings[matmul] = padding.measure(matmul)
            log.debug("padding is %s for %s", "faster" if self._paddings[matmul] else "slower", matmul)
        self._guesses_hold &= self._paddings[matmul] == pads

    def _note_kernel(self, kernel: Kernel) -> None:
        self._kernels.setdefault(kernel, False)

    def _start_kernels(self) -> None:
        if not (new := [kernel for kernel, is_started in self._kernels.items() if not is_started]):
            return
        before = set(self._compilation.builds.pending_kernels())
        with context.entered(self._compilation):
            for kernel in new:
                self._kernels[kernel] = True
                self._start_kernel(kernel)
        for build in set(self._compilation.builds.pending_kernels()) - before:
            self.kernel_builds.append(build)
            build.add_done_callback(lambda _: self._wake())

    def _start_kernel(self, kernel: Kernel) -> None:
        if kernel.call.startswith(cpp_hooks.KERNEL_CALL):
            cpp_hooks.start_ahead(*kernel)
        elif kernel.call.startswith("async_compile.triton("):
            try:
                arguments = ast.parse(kernel.call, mode="eval").body.args  # type: ignore[attr-defined]
                name, source = map(ast.literal_eval, arguments)
                AsyncCompile().triton(name, self._to_own_gpu.text(source) if self._to_own_gpu else source)
            except Exception:  # Inductor repeats this step, and raises the error itself.
                log.debug("cannot start %s ahead", kernel.name, exc_info=True)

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
