"""A report's tables, as the terminal and the page both show them."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from raycompile.report import reasons, run_summary
from raycompile.report.counters import FALLBACK, MISS, WHOLE
from raycompile.report.read_recording import ORDERS, MemoryEstimate, Rank, Report

_COUNTS = {
    "compiled_remote": "Built by actors",
    "compiled_local": "Built on this machine",
    "cache_hits": "Served by the store",
    "deduplicated": "Joined to another process's build",
    "graph_cache_hits": "Graph entries from the store",
    "graphs_remote": "Graphs compiled by actors",
    "graphs_ahead": "Backward graphs compiled ahead",
    "pieces_compiled": "Distinct pieces of graphs",
    "pieces_reused": "Further uses of those pieces",
    "eager_calls": "Calls that ran eagerly meanwhile",
    "benchmarked_remote": "Timed by actors",
    "benchmarked_local": "Timed in the process",
    "decisions_joined": "Tuning decisions taken from others",
    "retries": "Retries",
    "timeouts": "Timeouts",
}
_LONGEST_NAME = 48


class Table(NamedTuple):
    title: str

    columns: tuple[str, ...]
    """The headings. A column whose heading starts with ``#`` holds numbers."""

    rows: Sequence[tuple[str, ...]]

    if_empty: str = "None."


def heading(report: Report) -> tuple[str, str, str]:
    about = report.about
    began = datetime.fromtimestamp(about["began"]).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    return (
        f"{about['program'] or 'python'}: {report.compile_seconds:.1f} s compiling, "
        f"{sum(report.waits.values()):.1f} s of it waiting",
        f"{began}, rank {about['rank']} on {about['host']}, "
        f"torch {about['torch']}, raycompile {about['raycompile']}",
        f"Avoided: {run_summary.avoided(report.counts)}.",
    )


def _short(name: str) -> str:
    """Inductor names a kernel after all of its operators, and ends with a number."""
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 11]}...{name[-8:]}"


def _ranks(report: Report) -> Table:
    def role(it: Rank) -> str:
        if it["rank"] == report.about["rank"]:
            return "The others waited for this one, which the tables below are about."
        return f"It was ready about {report.compile_seconds - it['compile_seconds']:.1f} s sooner."

    counted = "graphs_remote", "compiled_remote", "compiled_local", "cache_hits", "deduplicated"
    rows = [
        (
            *(str(it["rank"]), it["host"], f"{it['compile_seconds']:.1f}", f"{it['waiting_seconds']:.1f}"),
            *(f"{it['counts'][name]:,}" for name in counted),
            role(it),
        )
        for it in report.ranks
    ]
    numbers = "#Compiling, s", "#Waiting, s", "#Graphs", "#Kernels", "#Built here", "#Stored", "#Shared"
    return Table("Ranks", ("#Rank", "Host", *numbers, " "), rows)


def _reasons(title: str, prefix: str, counts: dict[str, int]) -> Table:
    rows = [(why, f"{count:,}", reasons.sentence(prefix + why)) for why, count in counts.items()]
    return Table(title, ("Reason", "#Count", "Meaning"), rows)


def _how(how: str, batch_size: int) -> str:
    return how if batch_size == 1 else f"{how}, the mean of a run of {batch_size}"


def _order_used(estimate: MemoryEstimate) -> str:
    peaks = estimate["bytes"]
    return min(peaks, key=peaks.__getitem__) if estimate["is_reordered"] else "original (reordering is off)"


def tables(report: Report) -> list[Table]:
    slowest = [
        (_short(it["name"]), f"{it['seconds']:.2f}", _how(it["how"], it["batch_size"]), it["lane"])
        for it in report.slowest
    ]
    winners = [
        (
            _short(it["name"]),
            it["winner"],
            "" if it["ms"] is None else f"{it['ms']:.4f}",
            str(it["candidates"] or ""),
        )
        for it in report.winners
    ]
    memory = [
        (
            it["name"],
            *(f"{it['bytes'][order] / 2**20:,.2f}" if order in it["bytes"] else "" for order in ORDERS),
            _order_used(it),
        )
        for it in report.memory
    ]
    graphs = [(it["name"], f"{it['seconds']:.1f}", it["source"], " ".join(it["why"])) for it in report.graphs]
    return [
        *[_ranks(report)] * bool(report.ranks),
        Table("Graphs", ("Function", "#Seconds", "From", "Why"), graphs),
        Table(
            "Work", ("What", "#Count"), [(text, f"{report.counts[name]:,}") for name, text in _COUNTS.items()]
        ),
        Table(
            "The driver waited for",
            ("What", "#Seconds"),
            [(what, f"{s:.2f}") for what, s in report.waits.items()],
        ),
        _reasons("Fallbacks", FALLBACK, report.fallbacks),
        _reasons("Graphs left whole", WHOLE, report.whole_reasons),
        _reasons("Why the store lacked graphs", MISS, report.miss_reasons),
        Table("Slowest kernels", ("Kernel", "#Seconds", "How", "Where"), slowest, "Nothing was built."),
        Table("Tuning winners", ("Choice", "Winner", "#ms", "#Candidates"), winners, "Nothing was tuned."),
        Table(
            "Estimated peak memory, MiB",
            ("Graph", *(f"#{order}" for order in ORDERS), "Order used"),
            memory,
            "No graph was lowered. One from a cache has no estimate.",
        ),
    ]
