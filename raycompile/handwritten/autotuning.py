"""Decides among all the configs of a ``triton.autotune`` at once, when Triton asks for the first one's time.

Triton then gets each time in turn, and goes on as it always does.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import config as compiler_config
from triton.runtime import Heuristics, JITFunction

from raycompile.client.calls import NoAnswerError
from raycompile.client.ticket import Build
from raycompile.compilation import marks
from raycompile.errors import CompileTimeoutError, WorkerCrashError
from raycompile.handwritten import building, timing
from raycompile.handwritten.building import Cluster
from raycompile.jobs.job import Job
from raycompile.jobs.questions import Publish
from raycompile.kernels import triton_calls
from raycompile.kernels.triton_calls import CompileCall
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.settings import Settings
from raycompile.system import digests, machine
from raycompile.tuning import gpu_load, sharing
from raycompile.tuning.sharing import Result

log = logging.getLogger(__name__)


@dataclass
class _Offer:
    """The configs that have survived pruning, and then the times that Triton has yet to ask for."""

    configs: list[Any]
    times: list[Any] = field(default_factory=list)


_offers: "weakref.WeakKeyDictionary[Any, _Offer]" = weakref.WeakKeyDictionary()


def prune_configs(
    _settings: Settings, original: Callable[..., Any], tuner: Any, *args: object, **kwargs: object
) -> Any:
    """An autotuner calls this when it has no winner for its key."""
    configs = original(tuner, *args, **kwargs)
    if isinstance(configs, list | tuple):
        _offers[tuner] = _Offer(list(configs))
    return configs


def time_config(
    settings: Settings, original: Callable[..., Any], tuner: Any, /, *args: Any, config: Any, **meta: Any
) -> Any:
    """A subclass of Triton's autotuner that asks for other configs, or in another order, is left alone."""
    offer = _offers.pop(tuner, None)
    if offer is None or not offer.configs or config is not offer.configs[0] or not _is_plain(tuner):
        return original(tuner, *args, config=config, **meta)
    if not offer.times:
        with activity.compiling(tuner.base_fn.__name__, settings):
            offer.times = _Tuning(settings, original, tuner, offer.configs, args, meta).decide()
    _offers[tuner] = _Offer(offer.configs[1:], offer.times[1:])
    return offer.times[0]


def _kernel_of(tuner: Any) -> Any:
    kernel = tuner.fn
    while isinstance(kernel, Heuristics):
        kernel = kernel.fn
    return kernel


def _is_plain(tuner: Any) -> bool:
    return isinstance(_kernel_of(tuner), JITFunction) and not triton_calls.is_being_debugged()


class _Tuning:
    """One miss of one autotuner."""

    def __init__(
        self,
        settings: Settings,
        bench: Callable[..., Any],
        tuner: Any,
        configs: list[Any],
        args: Any,
        meta: Any,
    ) -> None:
        self._cluster = Cluster(settings, waits_for_store=True)
        self._client = self._cluster.builds.client
        self._tuner, self._configs, self._args, self._meta = tuner, configs, args, meta
        self._name = tuner.base_fn.__name__
        self._bench = lambda position: bench(tuner, *args, config=configs[position], **meta)
        self._jobs: dict[int, tuple[CompileCall, Job]] = {}
        """By position: the configs that can be sent."""
        self._is_trusted = True

    def decide(self) -> list[Any]:
        with marks.noting_first_compile(self._cluster.settings, self._cluster.store):
            return self._decide()

    def _decide(self) -> list[Any]:
        for position in range(len(self._configs)):
            if (call := self._capture(position)) and (job := building.job_for(call)):
                self._jobs[position] = call, job
        key = self._key()
        if key is not None and (found := sharing.stored(self._cluster.store, key)) is not None:
            counters.add("decisions_joined")
            times: list[Any] = found.value
        else:
            try:
                times = self._build_and_time(key)
            finally:
                self._cluster.builds.cancel_all()
        medians = list(map(timing.median, times))
        activity.note_winner(self._name, str(self._configs[medians.index(min(medians))]), medians)
        return times

    def _capture(self, position: int) -> CompileCall | None:
        """Goes through a launch as far as the build."""
        config = self._configs[position]
        arguments = self._meta | config.all_kwargs()
        try:
            if config.pre_hook:  # It may set a tensor descriptor's block, which is part of the signature.
                config.pre_hook(self._tuner.nargs | arguments)
            with building.capturing() as calls:
                loaded = self._tuner.fn.run(*self._args, **arguments | {"warmup": True})
            call = calls[0] if calls else building.calls_so_far[loaded.hash]
            return call if call.target.backend in triton_calls.BACKENDS else None
        except Exception as error:  # Triton repeats this step, and raises the error itself.
            building.forget_failed_hashes(error)
            log.debug("cannot make a job of %s in %s", self._name, config, exc_info=True)
            return None

    def _key(self) -> str | None:
        """None if the winner is not to be shared.

        The jobs' keys cover arguments that the tuning key leaves out, for which a winner may not even fit.
        """
        if self._may_run_collectives():
            counters.add_reason("timer_may_run_collectives")
            return None
        if len(self._jobs) < len(self._configs) or compiler_config.force_disable_caches:
            return None
        arguments = self._tuner.nargs | self._meta
        tuning_key = [arguments[name] for name in self._tuner.keys if name in arguments]
        offered = list(map(str, self._configs)), [job.key for _, job in self._jobs.values()]
        timer = (
            getattr(self._tuner._do_bench, "__qualname__", ""),
            sharing.gpu_model(torch.cuda.current_device()),
        )
        return digests.short((tuning_key, offered, timer, compiler_config.cache_key_tag))

    def _may_run_collectives(self) -> bool:
        """A kernel that communicates has a timer of its own, which all ranks must call in the same order."""
        distributed = torch.distributed
        has_peers = (
            distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
        )
        return bool(has_peers and not timing.is_tritons_own(self._tuner._do_bench))

    def _build_and_time(self, key: str | None) -> list[Any]:
        builds = {
            position: self._cluster.submit(call, job, is_candidate=True)
            for position, (call, job) in self._jobs.items()
            if not call.is_cached()
        }
        if key is None or torch.cuda.is_current_stream_capturing():
            return self._time(builds, in_order=True)
        torch.cuda.synchronize()  # A collective in flight must not hold up the ranks that wait for this one.
        if (found := self._claim(key, builds)) is not None:
            counters.add("decisions_joined")
            return found.value  # type: ignore[no-any-return]
        try:
            times = self._time(builds, in_order=False)
        except BaseException:
            self._client.call(Publish(key, None))
            raise
        own = Result(times, self._is_trusted and not gpu_load.LoadWatch().is_shared())
        waits = bool(builds) and machine.has_other_ranks()  # Timings alone are not worth a cluster's start.
        return sharing.publish(self._client, self._cluster.store, key, own, waits).value  # type: ignore[no-any-return]

    def _claim(self, key: str, builds: dict[int, Build]) -> Result | None:
        """A cluster that is starting has until there is something to time."""
        with activity.waiting("builds"):
            if not self._client.is_up and len(builds) == len(self._configs):
                concurrent.futures.wait(builds.values(), return_when=concurrent.futures.FIRST_COMPLETED)
        with contextlib.suppress(NoAnswerError):
            return sharing.claim(self._client, key) if self._client.is_up else None
        return None

    def _time(self, builds: dict[int, Build], in_order: bool) -> list[Any]:
        positions = self._built(builds, in_order)
        return timing.time_all(self._tuner, self._bench, positions, len(self._configs), may_drop=not in_order)

    def _built(self, builds: dict[int, Build], in_order: bool) -> Iterator[int]:
        """The positions of the configs that can be timed, as they become so."""
        position_of: dict[Any, int] = {build: position for position, build in builds.items()}
        arriving = map(
            position_of.__getitem__,
            activity.each_awaited("builds", concurrent.futures.as_completed(position_of)),
        )
        every = range(len(self._configs))
        order = (
            iter(every) if in_order else itertools.chain((it for it in every if it not in builds), arriving)
        )
        skipped: list[Exception] = []
        for position in order:
            try:
                if position in builds:
                    with activity.waiting("builds"):
                        building.settle(self._jobs[position][0], builds[position])
            except (WorkerCrashError, CompileTimeoutError) as error:
                skipped.append(error)
                is_fatal = (
                    isinstance(error, CompileTimeoutError) and self._cluster.settings.on_timeout == "raise"
                )
                if is_fatal or len(skipped) == len(every):
                    raise
                self._is_trusted = False
                counters.warn_once(self._jobs[position][0].hash, f"skipping a tuning candidate. {error}")
            else:
                yield position
