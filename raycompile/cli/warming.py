"""``raycompile run --warm``: runs a command to fill the store, and checks that all of its work is there."""

import contextlib
import os
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import click

from raycompile.cli.connection import CommandConnection
from raycompile.errors import ClusterUnavailableError
from raycompile.jobs.questions import CountMissing
from raycompile.jobs.store_spec import Name, StoreSpec
from raycompile.report import reasons, run_summary
from raycompile.report.counters import FALLBACK
from raycompile.settings import Settings
from raycompile.system.redaction import redact

_NOT_STORED = (
    *("graph_key_unknown", "graph_has_untrusted_timing", "graph_runs_collectives", "graph_caches_are_off"),
    *("store_unavailable", "compile_threads_is_1", "triton_debugging", "other_device", "needs_this_process"),
    *("result_not_found", "process_limit", "shut_down", "unsupported_torch", "cuda_graph_capture"),
)
_LAST_WRITES_S = 10.0  # The command's sidecars go on writing for a moment after its exit.


def run(command: Sequence[str], env: Mapping[str, str], folder: str, settings: Settings) -> int:
    """Returns the exit status. What a local cache has never reaches the store, so the caches are new."""
    caches = {name: os.path.join(folder, name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    # Small graphs then wait for the store too.
    waits = {"RAYCOMPILE_WORKER_WAIT_S": str(settings.worker_wait_s or 60), "RAYCOMPILE_BACKGROUND": "off"}
    with subprocess.Popen(command, env={**env, **caches, **waits}) as process:
        signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to the command too.
        signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    click.echo(run_summary.summary(folder), err=True)
    if process.returncode:
        return process.returncode if process.returncode > 0 else 128 - process.returncode
    found = run_summary.read(folder)
    for problem in (problems := list(_problems(found, settings))):
        click.echo(f"raycompile: the store is not warm. {problem}", err=True)
    if not problems:
        click.echo(
            f"raycompile: the store has all {len(found.entries):,} entries that this run used", err=True
        )
    return int(bool(problems))


def _problems(found: run_summary.Run, settings: Settings) -> Iterator[str]:
    if not found.entries:
        yield "This run has used no entry. It compiled nothing, or could not write to the store."
    for reason in found.counts:
        if reason.startswith(FALLBACK) and reason.split(":")[1] in _NOT_STORED:
            yield reasons.sentence(reason)
    if found.untrusted_results:
        yield f"{found.untrusted_results} tuning results were not kept, because the GPU had other work."
    by_store: defaultdict[tuple[str | None, str], list[Name]] = defaultdict(list)
    for address, location, name in found.entries:
        by_store[address, location].append(name)
    for (address, location), names in by_store.items():
        store = StoreSpec(settings.store if redact(settings.store) == location else location, False, None)
        try:
            if missing := _count_missing(replace(settings, address=address), store, tuple(names)):
                yield f"It lacks {missing:,} of the {len(names):,} entries that this run used."
        except ClusterUnavailableError as error:
            yield f"It could not be checked: {error}"


def _count_missing(settings: Settings, store: StoreSpec, names: tuple[Name, ...]) -> int:
    deadline = time.monotonic() + _LAST_WRITES_S
    with contextlib.closing(CommandConnection(settings.cluster, may_start=False)) as cluster:
        while (missing := cluster.ask(CountMissing(store, names))) and time.monotonic() < deadline:
            time.sleep(1)
    return missing
