"""What all the processes that one ``raycompile run`` has started on this machine have done."""

import atexit
import contextlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from raycompile.jobs.store_spec import Name
from raycompile.report import graph_rows
from raycompile.report.counters import FALLBACK, MISS, counters
from raycompile.report.graph_rows import Row
from raycompile.report.store_use import store_use
from raycompile.settings import SUMMARY_VARIABLE
from raycompile.system.redaction import printable, redact

_MOST_ROWS = 8
_KINDS = {"graphs": "entries of graphs", "kernels": "kernels", "tuning": "tuning results"}


class Entry(NamedTuple):
    address: str | None
    location: str
    """Of its store, without any secret."""
    name: Name


class Run(NamedTuple):
    processes: int
    counts: Counter[str]
    rows: list[Row]
    entries: dict[Entry, bool]
    """Those that were read or written, each with whether it was written."""
    untrusted_results: int


@atexit.register
def save() -> None:
    """Also call this after each compile, since a worker may be killed."""
    if (folder := os.environ.get(SUMMARY_VARIABLE)) and (totals := counters.totals()):
        entries = [
            (it.cluster.address, redact(it.store.location), *it.name, is_new)
            for it, is_new in store_use.so_far().items()
        ]
        with contextlib.suppress(OSError):  # The command has ended, or this is another machine.
            partial = Path(folder, f"{os.getpid()}.partial")
            partial.write_text(
                json.dumps([totals, list(graph_rows.rows), entries, store_use.untrusted_results])
            )
            partial.replace(partial.with_suffix(".json"))


def read(folder: str) -> Run:
    each = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    entries: dict[Entry, bool] = {}
    for address, location, kind, key, is_new in (it for _, _, listed, _ in each for it in listed):
        entry = Entry(address, location, Name(kind, key))
        entries[entry] = is_new or entries.get(entry, False)
    counts = sum((Counter[str](it[0]) for it in each), Counter[str]())
    return Run(len(each), counts, [row for it in each for row in it[1]], entries, sum(it[3] for it in each))


def avoided(counts: Counter[str] | dict[str, int]) -> str:
    graphs_s, kernels_s = (counts.get(f"{it}_ms_avoided", 0) / 1000 for it in ("graph", "kernel"))
    return (
        f"{graphs_s:.1f} s of compiling graphs and {kernels_s:.1f} s of building kernels "
        "(an estimate, from what the reused work took when it was done)"
    )


def summary(folder: str) -> str:
    processes, total, rows, entries, _ = read(folder)
    if not processes:
        return "raycompile: nothing was compiled with Inductor or Triton on this machine"
    lines = [
        f"raycompile: {processes} process{'es' * (processes > 1)} compiled",
        f"  avoided: {avoided(total)}",
        f"  kernels: {total['compiled_remote']} built by actors, {total['compiled_local']} built here, "
        f"{total['cache_hits']} from the store, {total['deduplicated']} shared",
        f"  graphs: {total['graphs_remote']} forward and {total['graphs_ahead']} backward compiled by "
        f"actors, {total['pieces_reused']} pieces reused, {total['graph_cache_hits']} entries from the store",
        *_graph_lines(rows),
    ]
    if written := _count_by_kind({it.name for it, is_new in entries.items() if is_new}):
        lines.append(f"  sent to the store: {', '.join(f'{written[it]} {_KINDS[it]}' for it in _KINDS)}")
    for label, prefix in (("the store missed", MISS), ("fallbacks", FALLBACK)):
        if reasons := [
            f"{it.removeprefix(prefix)} {total[it]}" for it in sorted(total) if it.startswith(prefix)
        ]:
            lines.append(f"  {label}: {', '.join(reasons)}")
    return "\n".join(lines)


def _count_by_kind(names: set[Name]) -> Counter[str]:
    """Marks and descriptions are stored under the kind ``graphs`` too. Only a graph's entry has a note."""
    return Counter(it.kind for it in names if it.kind != "graphs" or Name("notes", it.key) in names)


def _graph_lines(rows: list[Row]) -> list[str]:
    """The slowest graphs, each as the process that it took longest saw it."""
    by_name = {it["name"]: it for it in sorted(rows, key=lambda it: it["seconds"])}
    slowest = sorted(by_name.values(), key=lambda it: -it["seconds"])
    lines = [
        printable(
            f"    {it['name']}: {it['seconds']:.1f} s, from {it['source']}. {' '.join(it['why'])}".rstrip()
        )
        for it in slowest[:_MOST_ROWS]
    ]
    rest = len(slowest) - _MOST_ROWS
    return lines + [f"    and {rest} more, which RAYCOMPILE_RECORD=on would show"] * (rest > 0)
