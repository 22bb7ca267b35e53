"""One report for all the ranks of a job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from raycompile.report import read_recording
from raycompile.report.read_recording import DRIVER, Rank, Report, Span


def of_newest_job(files: Sequence[Path]) -> list[Path]:
    """``files`` come newest first. Jobs that are started alike look the same, so each rank has its newest."""
    newest = read_recording.header(files[0])
    if newest is None or not newest.get("job"):
        return [files[0]]
    by_rank: dict[object, Path] = {}
    for file in files:
        about = read_recording.header(file)
        if about and all(about.get(it) == newest.get(it) for it in ("job", "program")):
            by_rank.setdefault(str(about.get("rank")), file)
    return list(by_rank.values())


def combine(reports: Sequence[Report]) -> Report:
    """Ranks meet at their collectives, so the rest wait for the one that compiles for longest."""
    if len(reports) == 1:
        return reports[0]
    reports = sorted(reports, key=lambda it: it.about["rank"])
    began = min(it.about["began"] for it in reports)

    def shifted(report: Report, spans: list[Span]) -> list[Span]:
        return [replace(it, start=it.start + report.about["began"] - began) for it in spans]

    lanes = {f"{DRIVER} of rank {it.about['rank']}": shifted(it, it.lanes[DRIVER]) for it in reports}
    for report in reports:
        for name, spans in report.lanes.items():
            if name != DRIVER:  # A job that several ranks have joined is in each one's recording.
                lanes.setdefault(name, []).extend(it for it in shifted(report, spans) if it.kind != "joined")
    return replace(
        max(reports, key=lambda it: it.compile_seconds),
        seconds=max(it.seconds + it.about["began"] - began for it in reports),
        lanes={name: spans for name, spans in lanes.items() if spans},
        ranks=[
            Rank(
                rank=it.about["rank"],
                host=it.about["host"],
                compile_seconds=it.compile_seconds,
                waiting_seconds=sum(it.waits.values()),
                counts=it.counts,
            )
            for it in reports
        ],
    )
