"""A report's tables, as the terminal and the page both show them."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from raycompile.report.read_recording import ORDERS, MemoryEstimate, Report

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


class Table(NamedTuple):
    title: str

    columns: tuple[str, ...]
    """The headings. A column whose heading starts with ``#`` holds numbers."""

    rows: Sequence[tuple[str, ...]]

    if_empty: str = "None."


def heading(report: Report) -> tuple[str, str]:
    about = report.about
    began = datetime.fromtimestamp(about["began"]).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    return (
        f"{about['program'] or 'python'}: {report.compile_seconds:.1f} s compiling, "
        f"{sum(report.waits.values()):.1f} s of it waiting",
        f"{began}, rank {about['rank']} on {about['host']}, "
        f"torch {about['torch']}, raycompile {about['raycompile']}",
    )


def _how(how: str, batch_size: int) -> str:
    return how if batch_size == 1 else f"{how}, the mean of a run of {batch_size}"


def _order_used(estimate: MemoryEstimate) -> str:
    peaks = estimate["bytes"]
    return min(peaks, key=peaks.__getitem__) if estimate["is_reordered"] else "original (reordering is off)"


def tables(report: Report) -> list[Table]:
    slowest = [
        (it["name"], f"{it['seconds']:.2f}", _how(it["how"], it["batch_size"]), it["lane"])
        for it in report.slowest
    ]
    winners = [
        (it["name"], it["winner"], "" if it["ms"] is None else f"{it['ms']:.4f}", str(it["candidates"] or ""))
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
    return [
        Table(
            "Work", ("What", "#Count"), [(text, f"{report.counts[name]:,}") for name, text in _COUNTS.items()]
        ),
        Table(
            "The driver waited for",
            ("What", "#Seconds"),
            [(what, f"{s:.2f}") for what, s in report.waits.items()],
        ),
        Table("Fallbacks", ("Reason", "#Count"), [(why, f"{n:,}") for why, n in report.fallbacks.items()]),
        Table(
            "Graphs left whole",
            ("Reason", "#Count"),
            [(why, f"{n:,}") for why, n in report.whole_reasons.items()],
        ),
        Table(
            "Why the store lacked graphs",
            ("Reason", "#Count"),
            [(why, f"{n:,}") for why, n in report.miss_reasons.items()],
        ),
        Table("Slowest kernels", ("Kernel", "#Seconds", "How", "Where"), slowest, "Nothing was built."),
        Table("Tuning winners", ("Choice", "Winner", "#ms", "#Candidates"), winners, "Nothing was tuned."),
        Table(
            "Estimated peak memory, MiB",
            ("Graph", *(f"#{order}" for order in ORDERS), "Order used"),
            memory,
            "No graph was lowered. One from a cache has no estimate.",
        ),
    ]
