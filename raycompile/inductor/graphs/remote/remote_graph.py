"""One graph or piece, on its way through a graph actor or else through this process."""

import ast
import contextlib
import enum
import functools
import json
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import memory
from torch._inductor.async_compile import AsyncCompile

from raycompile.client.ticket import Build, BuildInProcessError, RejectedKernelError
from raycompile.errors import CompileTimeoutError, WorkerCrashError
from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.context import bound
from raycompile.inductor.core.tasks import Compiled, Task
from raycompile.inductor.graphs import cache, graph_keys
from raycompile.inductor.graphs.remote import eligibility, gpu_index, hooks, jobs, padding
from raycompile.inductor.graphs.remote.eligibility import CompileHereError
from raycompile.inductor.graphs.remote.jobs import Kernel, Miss, Result
from raycompile.inductor.kernels import cpp_hooks
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import JobNotice, Priority, Progress, Requeued, Started
from raycompile.report import activity
from raycompile.report.counters import counters

log = logging.getLogger(__name__)

# An actor compiles the backward graph beside the forward, and other ranks share its work.
_SAVED_SHARE = 0.3
_LONGEST_WAIT_S = 10.0


class Stage(enum.Enum):
    NEW = enum.auto()
    SENT = enum.auto()
    ARRIVED = enum.auto()
    FOR_HERE = enum.auto()
    DONE = enum.auto()


class _Postponed(BaseException):
    """Ends a call of ``compile_fx``. It is no Exception, so that torch lets it through."""


class RemoteGraph:
    """Only ``wake`` is called on another thread. The methods need the compilation entered."""

    def __init__(self, compilation: Compilation, task: Task, wake: Callable[[], None]) -> None:
        self._compilation, self._task, self._wake = compilation, task, wake
        self.estimated_s = eligibility.estimated_seconds(task.graph, task.inputs)
        self.stage = Stage.NEW
        self.is_started = False
        self.build: Build | None = None
        self.compiled: Compiled | None = None
        self._key = ""
        self._fake_inputs: Sequence[object] = ()
        self._job: Job | None = None
        self._renumbering: gpu_index.Renumbering | None = None
        self._paddings: dict[str, bool] = {}
        self._has_wrong_guess = False
        self._result: Result | None = None
        self._reported: deque[bytes] = deque()
        self._kernels: set[Kernel] = set()

    def send(self, has_others: bool) -> None:
        """Look in the caches, and send the graph if they lack it."""

        def on_miss(miss: Miss) -> None:
            try:
                self._submit(miss)
            except CompileHereError as error:
                self._keep_here(error.reason, str(error))
                if not has_others:  # Otherwise they are to be sent first.
                    return
            raise _Postponed

        self._renumbering = gpu_index.to_stand_in(self._task.graph, self._task.inputs)
        with contextlib.suppress(_Postponed):
            self._compile(hooks.Call(on_miss, renumbering=self._renumbering))

    def compile_here(self, because: CompileHereError) -> None:
        """The reason is counted only if no cache has the graph."""
        self._compile(hooks.Call(lambda _: self._keep_here(because.reason, str(because))))

    def follow(self) -> None:
        """Do this process's part for what the actor has reported, and take the result if it has come."""
        assert self.build is not None
        try:
            while self._reported:
                kind, content = json.loads(self._reported.popleft())
                if kind == "padding":
                    self._check_padding(*content)
                elif not self._has_wrong_guess:
                    self._start_kernel(Kernel(*content))
            if self.build.done() and not self._has_wrong_guess:
                self.build.result()
                self._on_result(jobs.take_result(self.build.order.destination))
            if self._has_wrong_guess:
                self._send_again()
        except Exception as error:
            self._on_failure(error)

    def finish(self) -> None:
        """Load the result, or else compile the graph as stock does, which also raises the user's errors."""
        result, self._result = self._result, None
        if result is None:
            self._compile(None)
            return
        self._compile(call := hooks.Call(lambda _: self._keep_here("graph_did_not_load"), self._key, result))
        if call.result is not None:
            with cache.ignoring_failure():
                AOTAutogradCache._write_to_local_cache(self._key, result.autograds_entry)
            counters.add("graphs_ahead", result.has_backward)
            for kind, signpost in result.memory_estimates:
                with activity.step(f"{kind} {self._task.name}"):
                    memory.signpost_event(*signpost)

    def forget_real_inputs(self) -> None:
        self._task = self._task._replace(inputs=self._fake_inputs)

    def cancel(self) -> None:
        if self.build is not None:
            self._compilation.builds.cancel([self.build])
            jobs.discard(self.build.order.destination)

    def _compile(self, call: hooks.Call | None) -> None:
        with bound(hooks.call, call):
            self.compiled = self._task.compile(self._task.inputs)
        self.stage = Stage.DONE

    def _submit(self, miss: Miss) -> None:
        compilation, task = self._compilation, self._task
        eligibility.check_graph(compilation, task.graph, miss.fake_inputs)
        if not miss.key:
            raise CompileHereError("graph_cannot_be_sent", "AOTAutograd has no key for it")
        try:
            job = jobs.job(compilation, task.name, task.graph, miss)
        except graph_keys.NoKeyError as error:
            raise CompileHereError("graph_cannot_be_sent", str(error)) from None
        except Exception as error:
            log.debug("cannot make a job of %s", task.name, exc_info=True)
            raise CompileHereError("graph_cannot_be_sent", repr(error)) from None
        self._key, self._job, self.stage = miss.aot_config.cache_info.cache_key, job, Stage.SENT
        self._fake_inputs = list(miss.fake_inputs)
        gains = eligibility.trains(miss.fake_inputs) or eligibility.has_other_ranks()
        self._send(job, worth_waiting_s=min(_LONGEST_WAIT_S, _SAVED_SHARE * self.estimated_s * gains))

    def _send(self, job: Job, worth_waiting_s: float) -> None:
        builds = self._compilation.builds
        self._reported, self.is_started, self._has_wrong_guess = deque(), False, False
        request = builds.request(job, jobs.new_destination(), Priority.NEEDED, is_candidate=False)
        on_notice = functools.partial(self._on_notice, self._reported)
        self.build = builds.send(replace(request, worth_waiting_s=worth_waiting_s, on_notice=on_notice))
        self.build.add_done_callback(lambda _: self._wake())

    def _send_again(self) -> None:
        """This ends, since each time the actor has one more answer."""
        assert self.build is not None
        assert self._job is not None
        self.cancel()
        counters.add("retries")
        self._send(jobs.with_paddings(self._job, self._paddings), self.build.order.worth_waiting_s)

    def _on_notice(self, reported: deque[bytes], notice: JobNotice) -> None:
        if isinstance(notice, Progress):
            reported.extend(notice.parts)
        elif isinstance(notice, Started | Requeued):
            self.is_started = isinstance(notice, Started)
        self._wake()

    def _on_result(self, result: Result) -> None:
        for matmul, pads in result.paddings.items():
            self._check_padding(matmul, pads)
        if not self._has_wrong_guess:
            for kernel in result.kernels:
                self._start_kernel(kernel)
            self._result = result.for_gpu(self._renumbering.old) if self._renumbering else result
            self.stage = Stage.ARRIVED

    def _check_padding(self, matmul: str, pads: bool) -> None:
        if matmul not in self._paddings:
            self._paddings[matmul] = padding.measure(matmul)
            log.debug("padding is %s for %s", "faster" if self._paddings[matmul] else "slower", matmul)
        self._has_wrong_guess |= self._paddings[matmul] != pads

    def _start_kernel(self, kernel: Kernel) -> None:
        if kernel in self._kernels:
            return
        self._kernels.add(kernel)
        if kernel.call.startswith(cpp_hooks.KERNEL_CALL):
            cpp_hooks.start_ahead(*kernel)
        elif kernel.call.startswith("async_compile.triton("):
            try:
                arguments = ast.parse(kernel.call, mode="eval").body.args  # type: ignore[attr-defined]
                name, source = map(ast.literal_eval, arguments)
                if self._renumbering:
                    source = gpu_index.from_stand_in(self._renumbering.old).text(source)
                AsyncCompile().triton(name, source)
            except Exception:  # Inductor repeats this step, and raises the error itself.
                log.debug("cannot start %s ahead", kernel.name, exc_info=True)

    def _on_failure(self, error: Exception) -> None:
        if isinstance(error, BuildInProcessError):
            self._keep_here(error.reason)
        elif isinstance(error, CompileHereError):
            self._keep_here(error.reason, str(error))
        elif isinstance(error, RejectedKernelError):
            self._keep_here(error.outcome.error_type, str(error))
        elif isinstance(error, WorkerCrashError | CompileTimeoutError):
            is_crash = isinstance(error, WorkerCrashError)
            if is_crash and not self._compilation.settings.fallback:
                raise error
            self._keep_here(reason := "worker_crashed" if is_crash else "worker_timed_out")
            counters.warn_once(f"graph {reason}", f"compiling a graph in this process. {error}")
        else:
            self._keep_here("graph_failed_on_actor", repr(error))

    def _keep_here(self, reason: str, detail: str = "") -> None:
        log.debug("compiling %s in this process: %s", self._task.name, detail or reason)
        if reason != eligibility.NEEDS_NO_CODE:
            counters.add_reason(reason)
        self.stage = Stage.FOR_HERE
