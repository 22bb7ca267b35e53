"""Reads a recording, and works out what a report shows."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict, cast

from raycompile.errors import RaycompileError
from raycompile.report.counters import FALLBACK, MISS, SLOWEST, WHOLE, Stats
from raycompile.report.graph_rows import Row
from raycompile.report.write_recording import FORMAT, SUFFIX

DRIVER = "driver"
ORDERS = ("original", "lpmf", "bfs", "dfs")

_COUNTERS = [name for name, value in vars(Stats()).items() if isinstance(value, int)]


class RecordingError(RaycompileError):
    """A recording is missing, damaged or too new."""


class Header(TypedDict):
    """The first line of a recording."""

    format: int
    raycompile: str
    torch: str
    program: str
    host: str
    rank: int
    began: float
    job: str
    """The same for the ranks of one job. Empty for a lone process."""


class _Event(TypedDict, total=False):
    """Any later line of a recording. Its ``kind`` decides which fields it has: see docs/reports.md."""

    kind: str
    name: str
    end: float
    seconds: float
    depth: int
    how: str
    lane: str
    batch_size: int
    winner: str
    candidates: int
    ms: float | None
    is_reordered: bool
    bytes: dict[str, int]
    counts: dict[str, int]
    source: str
    why: list[str]


class SlowBuild(TypedDict):
    """One of the builds that took longest."""

    name: str
    seconds: float
    how: str
    lane: str
    batch_size: int


class Winner(TypedDict):
    """The candidate that a tuning decision chose."""

    name: str
    winner: str
    candidates: int
    ms: float | None


class MemoryEstimate(TypedDict):
    """Inductor's estimate of a graph's peak memory, under each order of its nodes that it tried."""

    name: str
    is_reordered: bool
    bytes: dict[str, int]


class Rank(TypedDict):
    """One process of a job."""

    rank: int
    host: str
    compile_seconds: float
    waiting_seconds: float
    counts: dict[str, int]


@dataclass(frozen=True)
class Span:
    """One interval on the timeline."""

    name: str

    kind: str
    """``step``, ``wait``, ``timing``, or a build's ``remote``, ``joined``, ``local`` or ``failed``."""

    start: float
    seconds: float
    depth: int = 0


@dataclass(frozen=True)
class Report:
    """Everything that ``raycompile report`` shows. ``--json`` prints these fields as they are."""

    about: Header
    seconds: float

    compile_seconds: float
    """The time spent compiling. Unlike ``seconds``, it leaves out the time between compiles."""

    counts: dict[str, int]
    fallbacks: dict[str, int]
    whole_reasons: dict[str, int]
    miss_reasons: dict[str, int]
    waits: dict[str, float]
    slowest: list[SlowBuild]
    winners: list[Winner]
    memory: list[MemoryEstimate]
    lanes: dict[str, list[Span]]
    graphs: list[Row]
    ranks: list[Rank] = field(default_factory=list)
    """If there are several. The rest of the report is about the one that compiled for longest."""


def find(path: Path) -> list[Path]:
    """The recordings at ``path``, newest first."""
    if path.is_file():
        return [path]
    if files := sorted(path.glob(f"*{SUFFIX}"), key=lambda file: -file.stat().st_mtime):
        return files
    raise RecordingError(
        f"There is no recording at {path}. Run your program with RAYCOMPILE_RECORD=on first."
    )


def header(file: Path) -> Header | None:
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        about = cast("Header | None", _parse(lines.readline(2**16)))
    return about if about is not None and isinstance(about.get("format"), int) else None


def read(file: Path) -> Report:
    if (about := header(file)) is None:
        raise RecordingError(f"{file} is not a recording. Their names end in {SUFFIX}.")
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        next(lines)
        if about["format"] > FORMAT:
            raise RecordingError(f"{file} has format {about['format']}. Upgrade raycompile to read it.")
        events: defaultdict[str, list[_Event]] = defaultdict(list)
        for number, line in enumerate(lines, 2):
            if event := _parse(line):
                events[str(event.get("kind"))].append(cast(_Event, event))
            elif line.strip() and line.endswith("\n"):  # A process that was killed leaves half a last line.
                raise RecordingError(f"Line {number} of {file} is damaged.")
    try:
        return _report(about, events)
    except (KeyError, TypeError, ValueError) as error:
        raise RecordingError(f"{file} is damaged: {error!r}") from None


def _parse(line: str) -> dict[str, object] | None:
    try:
        value = json.loads(line, parse_constant=int)  # Refuses NaN and Infinity.
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _report(about: Header, events: defaultdict[str, list[_Event]]) -> Report:
    counts = events["counts"][-1]["counts"] if events["counts"] else {}
    waits: defaultdict[str, float] = defaultdict(float)
    for event in events["wait"]:
        waits[event["name"]] += event["seconds"]
    lanes = _lanes(events)
    kernels = (it for it in events["build"] if it["seconds"] and not it.get("is_graph"))
    builds = sorted(kernels, key=lambda event: -event["seconds"])
    return Report(
        about=Header(
            format=about["format"],
            raycompile=about["raycompile"],
            torch=about["torch"],
            program=about["program"],
            host=about["host"],
            rank=about["rank"],
            began=float(about["began"]),
            job=about.get("job", ""),
        ),
        seconds=max((span.start + span.seconds for spans in lanes.values() for span in spans), default=0.0),
        compile_seconds=sum(event["seconds"] for event in events["step"] if event["depth"] == 0),
        counts={name: int(counts.get(name, 0)) for name in _COUNTERS},
        fallbacks=_reasons(counts, FALLBACK),
        whole_reasons=_reasons(counts, WHOLE),
        miss_reasons=_reasons(counts, MISS),
        waits=dict(sorted(waits.items(), key=lambda pair: -pair[1])),
        slowest=[_slow_build(event) for event in builds[:SLOWEST]],
        # Only the last winner under each name is shown: the same GEMM in a later layer adds nothing.
        winners=list({event["name"]: _winner(event) for event in events["winner"]}.values()),
        memory=[_memory_estimate(event) for event in events["memory"]],
        lanes=lanes,
        graphs=[
            Row(
                name=str(it["name"]),
                seconds=float(it["seconds"]),
                source=str(it["source"]),
                why=[*map(str, it["why"])],
            )
            for it in events["graph"]
        ],
    )


def _reasons(counts: dict[str, int], prefix: str) -> dict[str, int]:
    return {name.removeprefix(prefix): int(counts[name]) for name in counts if name.startswith(prefix)}


def _slow_build(event: _Event) -> SlowBuild:
    return SlowBuild(
        name=event["name"],
        seconds=event["seconds"],
        how=event["how"],
        lane=event["lane"],
        batch_size=event["batch_size"],
    )


def _winner(event: _Event) -> Winner:
    return Winner(
        name=event["name"],
        winner=event["winner"],
        candidates=event["candidates"],
        ms=None if event["ms"] is None else float(event["ms"]),
    )


def _memory_estimate(event: _Event) -> MemoryEstimate:
    return MemoryEstimate(
        name=event["name"],
        is_reordered=event["is_reordered"],
        bytes={order: int(event["bytes"][order]) for order in ORDERS if order in event["bytes"]},
    )


def _span(event: _Event, kind: str, depth: int = 0) -> Span:
    # A job that was joined may have started before the recording did.
    start = max(0.0, event["end"] - event["seconds"])
    return Span(str(event["name"]), kind, start, event["end"] - start, depth)


def _lanes(events: defaultdict[str, list[_Event]]) -> dict[str, list[Span]]:
    steps = [_span(event, "step", int(event["depth"])) for event in events["step"]]
    below = max((span.depth + 1 for span in steps), default=0)
    driver = steps + [_span(event, "wait", below) for event in events["wait"]]
    actors: defaultdict[str, list[Span]] = defaultdict(list)
    for event in (*events["build"], *events["timing"]):
        if event["seconds"]:
            actors[str(event["lane"])].append(_span(event, event.get("how", "timing")))
    in_order = sorted(actors, key=lambda name: (name.partition("-")[0], len(name), name))
    return {
        DRIVER: sorted(driver, key=lambda span: (span.start, span.depth)),
        **{name: _one_after_another(actors[name]) for name in in_order},
    }


def _one_after_another(spans: list[Span]) -> list[Span]:
    """Move spans earlier until none overlap: several results may have reached the driver together."""
    placed, latest = [], math.inf
    for span in sorted(spans, key=lambda span: -(span.start + span.seconds)):
        end = min(latest, span.start + span.seconds)
        latest = max(0.0, end - span.seconds)
        placed.append(replace(span, start=latest, seconds=end - latest))
    return placed[::-1]
