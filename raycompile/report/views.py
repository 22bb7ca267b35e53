"""A report in the terminal, as a page, and as a trace for Perfetto."""

import math
from collections.abc import Iterator

import jinja2
from rich.console import Console

from raycompile.report import terminal
from raycompile.report.read_recording import Report, Span
from raycompile.report.tables import heading, tables


def show(report: Report, console: Console) -> None:
    title, subtitle, avoided = heading(report)
    console.print(
        terminal.text(title, "bold"), terminal.text(subtitle, "dim"), terminal.text(avoided), sep="\n"
    )
    cells = max(10, console.width - 4 - min(40, max(map(len, report.lanes))))
    rows = [(lane, _bar(spans, report.seconds, cells)) for lane, spans in report.lanes.items()]
    scale = "0 s".ljust(cells - 10) + f"{report.seconds:.1f} s".rjust(10)
    terminal.table(console, "Timeline (# works, . waits)", ("Lane", scale), rows)
    for table in tables(report):
        terminal.table(console, *table)


def _bar(spans: list[Span], seconds: float, cells: int) -> str:
    """One lane of the timeline as text. Each character shows what goes on at the middle of its interval."""
    bar, per_second = [" "] * cells, cells / (seconds or 1)
    for span in sorted(spans, key=lambda span: span.depth):
        for cell in range(round(span.start * per_second), round((span.start + span.seconds) * per_second)):
            bar[cell] = "." if span.kind == "wait" else "#"
    return "".join(bar)


def page(report: Report) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html").render(
        report=report, heading=heading(report), tables=tables(report), ticks=_ticks(report.seconds)
    )


def _ticks(seconds: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(max(seconds, 0.001) / 8))
    step = next(unit * times for times in (1, 2, 5, 10) if seconds / (unit * times) <= 10)
    return [round(step * index, 6) for index in range(math.ceil(0.96 * seconds / step))]


def trace(report: Report) -> dict[str, object]:
    """The report's timeline in the Trace Event Format."""
    return {"traceEvents": list(_trace_events(report)), "displayTimeUnit": "ms"}


def _trace_events(report: Report) -> Iterator[dict[str, object]]:
    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": heading(report)[0]}}
    for number, (lane, spans) in enumerate(report.lanes.items(), 1):
        where = {"pid": 1, "tid": number}
        yield {"ph": "M", "name": "thread_name", "args": {"name": lane}, **where}
        for span in spans:
            start, end = round(span.start * 1e6), round((span.start + span.seconds) * 1e6)
            name = f"waiting for {span.name}" if span.kind == "wait" else span.name
            yield {"ph": "X", "name": name, "cat": span.kind, "ts": start, "dur": end - start, **where}
