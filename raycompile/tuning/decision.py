"""One tuning decision: claimed once across all ranks, and timed by an actor or else in this process."""

import contextlib
import contextvars
import logging
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, wait
from dataclasses import replace
from typing import Any

import cloudpickle
import torch
from torch._inductor import config

from raycompile.client.calls import NoAnswerError
from raycompile.client.ticket import Build, BuildInProcessError
from raycompile.compilation import untrusted_timings
from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.compilation.errors import StopTuning, inductor_error
from raycompile.compilation.futures import PromotableFuture
from raycompile.errors import CompileTimeoutError, RaycompileError
from raycompile.jobs.job import Job, Outcome, Verdict
from raycompile.jobs.protocol import Priority
from raycompile.jobs.questions import Measure, Publish, TunerHandle
from raycompile.jobs.trial import Timing, Trial
from raycompile.report.counters import counters
from raycompile.report.write_recording import recorder
from raycompile.tuning import gpu_lease, sharing, timing_checks
from raycompile.tuning.gpu_lease import AbandonedError, GpuLease
from raycompile.tuning.sharing import Result

log = logging.getLogger(__name__)

FAILED = Timing(math.inf)


class TimeItHereError(Exception):
    """No actor can time this decision. The text is for the user, if they should hear of it."""

    def __init__(self, reason: str, cause: str = "") -> None:
        super().__init__(cause)
        self.reason = reason


class Decision(PromotableFuture):
    """Runs ``work`` on a thread of its own, unless another rank does. Resolves to None if no actor could."""

    what = "tuning"

    def __init__(
        self,
        compilation: Compilation,
        lease: GpuLease,
        key: str,
        name: str,
        work: Callable[["Decision"], Any],
    ) -> None:
        super().__init__()
        self.key = key
        self.is_awaited = self.is_speculative = False
        self._compilation, self._lease, self._name, self._work = compilation, lease, name, work
        self._builds: list[Build] = []
        self._parts: list[Decision] = []
        self._tuner: TunerHandle | None = None

        self.is_trusted = True
        """False if a timing was disturbed or a candidate crashed. Such a result is used, but not stored."""

        self.unsafe: set[object] = set()
        """The candidates that crashed or hung. They are never to be run in this process."""

    def start(self, builds: Iterable[Build] = (), parts: Iterable["Decision"] = ()) -> "Decision":
        self._builds += builds
        self._parts += parts
        self._compilation.state(Decisions).by_key[self.key] = self
        # Later versions of torch keep Inductor's options in context variables.
        run = contextvars.copy_context().run
        try:
            threading.Thread(target=run, args=[self._run], name="raycompile-decision", daemon=True).start()
        except RuntimeError:  # This process may have no more threads.
            counters.add_reason("no_tuning_actor")
            self.set_result(None)
        return self

    def promote(self) -> None:
        if not self.is_awaited and not self.done():
            self.is_awaited = True
            self._compilation.builds.promote(list(self._builds))
            self._lease.wake_decisions()
            for part in self._parts:
                part.promote()

    # The next methods are for `work`, on the decision's thread.

    @property
    def priority(self) -> Priority:
        return Priority.AWAITED if self.is_awaited else Priority.NEEDED

    def result_of_part(self, part: "Decision") -> Any:
        """Wait for a decision that this one builds on, without promoting it."""
        result = Future.result(part)
        self.is_trusted &= part.is_trusted
        return result

    def needs(self, build: Build) -> None:
        """The build is promoted together with this decision."""
        self._builds.append(build)
        if self.is_awaited:
            self._compilation.builds.promote([build])

    def is_built(self, build: Build | None) -> bool:
        """Wait for a candidate's build. A fault of the cluster never gives False."""
        if self._lease.is_closed:
            raise AbandonedError
        if build is None or (error := build.exception()) is None:
            return True
        if isinstance(error, BuildInProcessError):
            raise TimeItHereError(error.reason)
        if isinstance(stop := inductor_error(build, error), StopTuning):
            raise stop
        log.debug("%s does not build: %s", build.request.job.name, error)
        self.is_trusted &= not isinstance(error, RaycompileError)
        return False

    def start_trial(self, trial: Trial, subject: object) -> Future[Outcome]:
        lease = self._lease
        assert self._tuner is not None
        trial = replace(trial, subject=cloudpickle.dumps(subject), conditions=lease.conditions)
        measure = Measure(
            self._tuner.tuner, Job("", self._name, lease.tuner_request.toolchain, trial), lease.timeout_s
        )
        return lease.ask(measure, self._tuner.tuner, self._tuner.is_borrowed, self)

    def timing(self, trial: Future[Outcome], candidate: object) -> Timing:
        outcome = trial.result()
        if outcome.verdict in (Verdict.UNABLE, Verdict.UNFIT, Verdict.LOST):
            log.debug("%s could not be timed: %s", self._name, outcome.detail)
            raise TimeItHereError("tuning_actor_failed", outcome.detail.strip().rpartition("\n")[2])
        counters.add("benchmarked_remote")
        recorder.add("timing", self._name, outcome.seconds, lane=outcome.lane)
        if outcome.timing is not None:
            self.is_trusted &= not outcome.timing.was_disturbed
            return outcome.timing
        if outcome.verdict is Verdict.REJECTED:
            log.debug("%s does not run as %s: %s", self._name, candidate, outcome.detail)
            return FAILED
        self.unsafe.add(candidate)
        self.is_trusted = False  # The GPU may be at fault.
        what = f"Timing {self._name} as {candidate} crashed on node {outcome.host}: {outcome.detail}"
        if outcome.verdict is Verdict.TIMED_OUT:
            counters.add("timeouts")
            limit = "the lower of compile_timeout_s and max_autotune_subproc_result_timeout_seconds"
            what = (
                f"Timing {self._name} as {candidate} took longer than {self._lease.timeout_s:g} s, {limit}."
            )
            if self._compilation.settings.on_timeout == "raise":
                raise StopTuning(CompileTimeoutError(what))
        counters.warn_once(f"{self.key} {candidate}", f"skipping a tuning candidate. {what}")
        return FAILED

    def _run(self) -> None:
        try:
            value, self.is_trusted = self._decide()
            if not self.is_trusted:
                untrusted_timings.note_use()
            self.set_result(value)
        except (AbandonedError, CancelledError):
            self.set_result(None)
        except (TimeItHereError, NoAnswerError) as error:
            reason = error.reason if isinstance(error, TimeItHereError) else "no_tuning_actor"
            counters.add_reason(reason)
            if isinstance(error, TimeItHereError) and str(error):
                counters.warn_once(reason, f"timing {self._name} in this process, because {error}")
            self.set_result(None)
        except StopTuning as stop:
            self.set_exception(stop)
        except Exception as error:  # Inductor's own code is about to meet the same kernel, and knows best.
            log.debug("cannot tune %s on an actor", self._name, exc_info=True)
            counters.add_reason("tuning_actor_failed")
            counters.warn_once(
                "tuning_actor_failed", f"timing {self._name} in this process, because of {error!r}"
            )
            self.set_result(None)

    def _decide(self) -> Result:
        client = self._lease.client
        if (
            found := sharing.stored(self._compilation.store, self.key) or sharing.claim(client, self.key)
        ) is not None:
            counters.add("decisions_joined")
            self._compilation.builds.cancel(self._builds)
            return found
        try:
            self._tuner = self._lease.ask(self._lease.tuner_request, "tuners", True, self).result()
            if self._tuner is None:
                raise TimeItHereError(
                    "no_tuning_actor" if self._lease.tuner_request.gpu.name else "no_room_on_gpu"
                )
            value = self._work(self)
        except BaseException:
            client.call(Publish(self.key, None))
            raise
        return _publish(self._compilation, self.key, Result(value, self.is_trusted))


class Decisions(FeatureState):
    """Those that a compilation has started. A later layer of a model finds the earlier one's here."""

    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)
        self.by_key: dict[str, Decision] = {}

    def finish(self) -> None:
        for decision in self.by_key.values():
            decision.promote()
        wait(self.by_key.values())


def _publish(compilation: Compilation, key: str, own: Result, may_store: bool = True) -> Result:
    store = compilation.store if may_store and config.autotune_local_cache else None
    return sharing.publish(compilation.builds.client, store, key, own)


def decide_here(compilation: Compilation, key: str, index: int, measure: Callable[[], Any]) -> Result:
    """Time it in this process, unless another rank does."""
    if torch.cuda.is_current_stream_capturing():  # Only what stock Inductor would do may happen now.
        return Result(measure(), is_trusted=False)
    client = compilation.builds.client
    # A sidecar is not worth starting for this, nor a coordinator worth waiting for.
    is_open, is_up = client.is_open, client.is_up
    found = sharing.stored(compilation.store, key) if is_open else None
    if found is None and is_up:
        torch.cuda.synchronize(index)  # A collective in flight must not hold up the ranks that wait for us.
        with contextlib.suppress(NoAnswerError):
            found = sharing.claim(client, key)
    if found is not None:
        counters.add("decisions_joined")
    else:
        try:
            with gpu_lease.paused(compilation), torch.cuda.device(index):
                own = Result(measure(), is_trusted=not timing_checks.gpu_load.is_shared())
        except BaseException:
            if is_up:
                client.call(Publish(key, None))
            raise
        found = _publish(compilation, key, own, may_store=is_open)
    if not found.is_trusted and timing_checks.is_compiling():
        untrusted_timings.note_use()
    return found
