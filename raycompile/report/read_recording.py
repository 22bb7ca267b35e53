"""Reads a recording, and works out what a report shows."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raycompile.errors import RaycompileError
from raycompile.report.counters import FALLBACK, SLOWEST, Stats
from raycompile.report.write_recording import FORMAT, SUFFIX

DRIVER = "driver"
ORDERS = ("original", "lpmf", "bfs", "dfs")

_COUNTERS = [name for name, value in vars(Stats()).items() if isinstance(value, int)]


class RecordingError(RaycompileError):
    pass


@dataclass(frozen=True)
class Span:
    name: str

    kind: str
    """``step``, ``wait``, ``timing``, or a build's ``remote``, ``joined``, ``local`` or ``failed``."""

    start: float
    seconds: float
    depth: int = 0


@dataclass(frozen=True)
class Report:
    about: dict[str, Any]
    seconds: float

    compile_seconds: float
    """Leaves out the time between compiles."""

    counts: dict[str, int]
    fallbacks: dict[str, int]
    waits: dict[str, float]
    slowest: list[dict[str, Any]]
    winners: list[dict[str, Any]]
    memory: list[dict[str, Any]]
    lanes: dict[str, list[Span]]


def find(path: Path) -> list[Path]:
    """The recordings at ``path``, newest first."""
    if path.is_file():
        return [path]
    if files := sorted(path.glob(f"*{SUFFIX}"), key=lambda file: -file.stat().st_mtime):
        return files
    raise RecordingError(
        f"There is no recording at {path}. Run your program with RAYCOMPILE_RECORD=on first."
    )


def read(file: Path) -> Report:
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        about = _parse(lines.readline(2**16))
        if about is None or not isinstance(about.get("format"), int):
            raise RecordingError(f"{file} is not a recording. Their names end in {SUFFIX}.")
        if about["format"] > FORMAT:
            raise RecordingError(f"{file} has format {about['format']}. Upgrade raycompile to read it.")
        events: defaultdict[str, list[Any]] = defaultdict(list)
        for number, line in enumerate(lines, 2):
            if event := _parse(line):
                events[str(event.get("kind"))].append(event)
            elif line.strip() and line.endswith("\n"):  # A process that was killed leaves half a last line.
                raise RecordingError(f"Line {number} of {file} is damaged.")
    try:
        return _report(about, events)
    except (KeyError, TypeError, ValueError) as error:
        raise RecordingError(f"{file} is damaged: {error!r}") from None


def _parse(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line, parse_constant=int)  # Refuses NaN and Infinity.
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _report(about: dict[str, Any], events: defaultdict[str, list[Any]]) -> Report:
    counts = events["counts"][-1]["counts"] if events["counts"] else {}
    waits: defaultdict[str, float] = defaultdict(float)
    for event in events["wait"]:
        waits[event["name"]] += event["seconds"]
    lanes = _lanes(events)
    builds = sorted((it for it in events["build"] if it["seconds"]), key=lambda event: -event["seconds"])
    return Report(
        about={
            name: about[name]
            for name in ("format", "raycompile", "torch", "program", "host", "rank", "began")
        },
        seconds=max((span.start + span.seconds for spans in lanes.values() for span in spans), default=0.0),
        compile_seconds=sum(event["seconds"] for event in events["step"] if event["depth"] == 0),
        counts={name: int(counts.get(name, 0)) for name in _COUNTERS},
        fallbacks={
            name.removeprefix(FALLBACK): int(counts[name]) for name in counts if name.startswith(FALLBACK)
        },
        waits=dict(sorted(waits.items(), key=lambda pair: -pair[1])),
        slowest=[_fields(event, "seconds", "how", "lane", "batch_size") for event in builds[:SLOWEST]],
        # A kernel's last word counts, and the same GEMM in a later layer says nothing new.
        winners=list(
            {
                it["name"]: _fields(it, "winner", "candidates")
                | {"ms": None if it["ms"] is None else float(it["ms"])}
                for it in events["winner"]
            }.values()
        ),
        memory=[
            _fields(event, "is_reordered")
            | {"bytes": {order: int(event["bytes"][order]) for order in ORDERS if order in event["bytes"]}}
            for event in events["memory"]
        ],
        lanes=lanes,
    )


def _fields(event: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: event[name] for name in ("name", *names)}


def _span(event: dict[str, Any], kind: str, depth: int = 0) -> Span:
    start = max(
        0.0, event["end"] - event["seconds"]
    )  # A job that was joined may be older than the recording.
    return Span(str(event["name"]), kind, start, event["end"] - start, depth)


def _lanes(events: defaultdict[str, list[Any]]) -> dict[str, list[Span]]:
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
    """A span ends when the driver heard of it, and news of several may come together."""
    placed, latest = [], math.inf
    for span in sorted(spans, key=lambda span: -(span.start + span.seconds)):
        end = min(latest, span.start + span.seconds)
        latest = max(0.0, end - span.seconds)
        placed.append(replace(span, start=latest, seconds=end - latest))
    return placed[::-1]
