"""Decides when a job should be built on this machine instead of the cluster."""

from typing import NamedTuple

from raycompile.client import failures
from raycompile.client.connection import ClusterConnection
from raycompile.client.ticket import Build, BuildInProcessError, Ticket
from raycompile.jobs.job import MAX_JOB_BYTES, Job
from raycompile.settings import Settings

QUEUED_S = 2.0
_STORE_S = 3.0

# Workers for CUTLASS and the like start only when asked. Building here meanwhile would double the memory.
_HEAVY_S = 15.0

# A worker stops a build at compile_timeout_s. This is the time on top, for the result to reach us.
_DELIVERY_S = 120.0

# Even with a longer compile_timeout_s, a local build starts after this long. The first result wins.
_LONGEST_BUILD_S = 1800.0

_MOST_INTERRUPTIONS = 8

_GRAPH_START_S = 0.3  # An idle graph actor has taken the job by then.
_LONGEST_GRAPH_WAIT_S = 120.0


class FallbackCause(NamedTuple):
    """Why a job is not left to the cluster."""

    reason: str
    """The key in ``Stats.fallback_reasons``."""

    cause: str = ""
    """The explanation for the user. Empty if the fallback is too ordinary for a warning."""


def size_refusal(job: Job) -> str | None:
    """Why the job is too large to send to the cluster, if it is."""
    if job.size <= MAX_JOB_BYTES:
        return None
    return f"the source of {job.name} has {job.size:,} bytes, and the cluster takes at most {MAX_JOB_BYTES:,}"


def abandon(build: Build, why: FallbackCause) -> None:
    """End a build that a closed client cannot do. With fallback on, the caller then builds it itself."""
    if not build.done():
        closed = failures.without_fallback(why.cause)
        build.set_exception(BuildInProcessError(why.reason) if build.request.settings.fallback else closed)


def _overdue(settings: Settings, running_s: float) -> FallbackCause | None:
    build_s = settings.compile_timeout_s
    limit_s = (min(build_s, _LONGEST_BUILD_S) if settings.fallback else build_s) + _DELIVERY_S
    if running_s > limit_s:
        return FallbackCause("result_overdue", f"a worker took a job, and no result came in {limit_s:.0f} s")
    return None


def _graph_cause(
    ticket: Ticket, cluster: ClusterConnection, now: float, stalled_since: float
) -> FallbackCause | None:
    """An asker awaits a graph only when it has nothing else to do, so it soon takes that graph back."""
    request = ticket.request
    has_workers = cluster.has_workers(request.job.toolchain)
    if ticket.awaited_at is None or now - ticket.awaited_at < request.worth_waiting_s:
        return None
    if has_workers and now - ticket.made_at < _GRAPH_START_S:
        return None
    patience_s = min(request.settings.worker_wait_s or 0.0, _LONGEST_GRAPH_WAIT_S)
    if patience_s and now - max(ticket.awaited_at, stalled_since) < patience_s:
        return None
    return FallbackCause("cluster_busy" if has_workers else "no_worker_yet")


def find_cause(
    ticket: Ticket, cluster: ClusterConnection, now: float, stalled_since: float
) -> FallbackCause | None:
    """Why the job should fall back now, or None to go on waiting for the cluster.

    ``stalled_since`` is when this client last saw the cluster work for it, or last had no jobs.
    """
    settings, toolchain = ticket.request.settings, ticket.request.job.toolchain
    status, down_because = cluster.status, cluster.down_because
    if ticket.failures:
        return FallbackCause(failures.REASONS[ticket.failures[0].verdict])
    if ticket.refusal is not None:
        return FallbackCause("job_too_large", ticket.refusal)
    if ticket.interruptions >= _MOST_INTERRUPTIONS:
        return FallbackCause(
            "worker_lost", f"the cluster was lost {ticket.interruptions} times during one build"
        )
    if ticket.started_at is not None:
        return _overdue(settings, now - ticket.started_at)
    if status is not None and toolchain in status.unfit:
        return FallbackCause(
            "no_matching_node", f"no node of the cluster can build them: {status.unfit[toolchain]}"
        )
    if ticket.may_be_stored and now - (ticket.awaited_at or now) < _STORE_S:
        return None
    if cluster.is_absent:
        return FallbackCause("no_spare_core")
    # Without fallback, a cluster that has answered before is given time to come back.
    if down_because is not None and (settings.fallback or not (cluster.was_ever_up or cluster.is_retrying)):
        return FallbackCause("no_cluster", f"the cluster cannot be used: {down_because}")
    if ticket.request.job.is_graph:
        return _graph_cause(ticket, cluster, now, stalled_since)
    if settings.fallback and cluster.has_workers(toolchain):
        # Jobs that are not yet awaited fall back too, so a stuck queue is noticed before Inductor waits.
        since = stalled_since if ticket.awaited_at is None else min(stalled_since, ticket.awaited_at)
        return FallbackCause("cluster_busy") if now - since > QUEUED_S else None
    if ticket.awaited_at is None:
        return None
    if settings.fallback:
        patience_s = _HEAVY_S if toolchain.memory and settings.worker_wait_s is None else settings.patience_s
        return FallbackCause("no_worker_yet") if now - ticket.awaited_at >= patience_s else None
    if now - max(ticket.awaited_at, stalled_since) > settings.patience_s:
        why = down_because or (status and status.trouble) or "the cluster is busy, empty or still starting"
        return FallbackCause(
            "no_worker_yet", f"no worker took it in worker_wait_s={settings.patience_s:g}: {why}"
        )
    return None
