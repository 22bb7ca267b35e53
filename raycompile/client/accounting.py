"""Counts and records how each job ended."""

import logging
import time

from raycompile.client import failures
from raycompile.client.ticket import Ticket
from raycompile.jobs.job import GraphBuild, Job, Outcome, Verdict
from raycompile.jobs.protocol import ClusterSpec, Finished
from raycompile.report.counters import counters
from raycompile.report.store_use import store_use
from raycompile.report.write_recording import recorder
from raycompile.system import machine

log = logging.getLogger(__name__)

_COUNTERS = {"store": "cache_hits", "joined": "deduplicated", "remote": "compiled_remote"}
_GRAPH_COUNTERS = {"store": "graph_cache_hits", "joined": "deduplicated", "remote": "graphs_remote"}


def built_by_cluster(cluster: ClusterSpec, ticket: Ticket, finished: Finished) -> None:
    how = _how(finished)
    if not ticket.request.is_guess:
        count(ticket.request.job, finished)
    if (store := ticket.request.store) is not None and finished.outcome.may_store:
        store_use.note(cluster, store, ticket.request.job.name_in(store), is_new=how == "remote")
    _record(ticket, finished.outcome, how)


def count(job: Job, finished: Finished) -> None:
    how, build = _how(finished), job.build
    if not isinstance(build, GraphBuild):
        counters.add(_COUNTERS[how])
    elif how != "remote" or build.stage == "forward":  # A graph's three jobs count as one graph.
        counters.add(_GRAPH_COUNTERS[how])
    if how != "remote":
        counters.add_avoided(finished.stored_s or finished.outcome.seconds, job.is_graph)


def _how(finished: Finished) -> str:
    return "store" if finished.from_store else "joined" if finished.joined else "remote"


def built_here(ticket: Ticket, outcome: Outcome, reason: str) -> None:
    counters.add_local(reason)
    _record(ticket, outcome, "local")
    if ticket.failures:
        first = ticket.failures[0]
        why = f"node {first.host} could not: {failures.summary(first)}"
        counters.warn_once(reason, f"built {ticket.request.job.name} here, because {why}")


def built_by_another_process(ticket: Ticket, outcome: Outcome) -> None:
    """Count a job that another process built into the same cache folder. It counts the fallback."""
    counters.add(_COUNTERS["joined"])
    _record(ticket, outcome, "joined")


def failed(ticket: Ticket, outcome: Outcome) -> None:
    log.debug("%s %s on %s: %s", ticket.request.job.name, outcome.verdict.value, outcome.host, outcome.detail)
    if outcome.verdict is Verdict.TIMED_OUT:
        counters.add("timeouts")
    _record(ticket, outcome, "failed")


def _record(ticket: Ticket, outcome: Outcome, how: str) -> None:
    if outcome.seconds and how != "failed" and not ticket.request.job.is_graph:
        counters.add_time(ticket.request.job.name, outcome.seconds)
    since_asked = time.monotonic() - ticket.builds[0].asked_at
    recorder.add(
        "build",
        ticket.request.job.name,
        outcome.seconds,
        how=how,
        lane=outcome.lane,
        since_asked=since_asked,
        batch_size=outcome.batch_size,
        **({"is_graph": True} if ticket.request.job.is_graph else {}),
    )


def found_no_cluster() -> None:
    if machine.has_several_nodes() and machine.rank() == 0:
        counters.warn_once(
            "not_shared",
            "this job has several nodes and no cluster address, so its nodes share no builds and no tuning. "
            "Start Ray on them, and set RAY_ADDRESS.",
        )
