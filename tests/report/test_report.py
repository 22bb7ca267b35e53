"""`raycompile report`, on a recording in format 1. Every later release must open that file as it is."""

import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from raycompile.cli import main
from raycompile.report.write_recording import recorder

RECORDING = Path(__file__).with_name("format1.raycompile.jsonl")


def report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], env={"COLUMNS": "160"})


def test_json():
    found = json.loads(report(RECORDING, "--json").stdout)
    assert (found["compile_seconds"], found["waits"]) == (8, {"builds": 1.5, "tuning": 0.5})
    assert (found["counts"]["cache_hits"], found["fallbacks"]) == (1, {"no_worker_yet": 1})
    assert [kernel["seconds"] for kernel in found["slowest"]] == [9, 2, 1, 0.5]
    assert [lane.split()[0] for lane in found["lanes"]] == [
        "driver",
        "compile-0",
        "compile-10",
        "local-0",
        "tuning-0",
    ]


def test_in_the_terminal_names_stay_text():
    output = report(RECORDING).stdout
    assert "[red]train</title>.py: 8.0 s compiling, 2.0 s of it waiting" in output
    assert "\x1b" not in output
    assert "forward graph 0/0 4.00 2.00 8.00 3.00 lpmf" in " ".join(output.split())


def test_the_trace_has_a_thread_for_each_lane_and_no_overlap_on_an_actors(tmp_path):
    assert report(RECORDING, "--trace", tmp_path / "trace.json").exit_code == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    slices = [
        event for event in events if event["ph"] == "X" and event["tid"] == threads["compile-0 on cpu-1"]
    ]
    assert (len(threads), len(slices)) == (5, 2)
    assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in itertools.pairwise(slices))
    assert all(event["ts"] >= 0 for event in events if event["ph"] == "X")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_names_stay_text(tmp_path):
    page = tmp_path / "report.html"
    assert report(RECORDING, "--html", page).exit_code == 0
    assert "http:" not in page.read_text()
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-first-run",
    ]
    options = ["--headless", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", *quiet]
    options += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    browser = subprocess.run(
        ["chromium", *options, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "<title>[red]train&lt;/title&gt;.py" in browser.stdout
    assert "<td>&lt;img src=x" in browser.stdout
    assert browser.stdout.count('class="lane"') == 5


def test_a_folder_gives_its_newest_and_half_a_last_line_is_dropped(tmp_path):
    os.utime(shutil.copy(RECORDING, tmp_path / "z.raycompile.jsonl"), (0, 0))
    (tmp_path / "a.raycompile.jsonl").write_text(RECORDING.read_text()[:-20])
    result = report(tmp_path, "--json")
    assert "newest of 2" in result.stderr
    assert json.loads(result.stdout)["fallbacks"] == {}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "has format 2"),
        ('{"format"', "\x00", "is not a recording"),
        ('{"kind": "timing"', "{", "Line 7 of"),
        ('"seconds": 1.5', '"seconds": "long"', "is damaged"),
        ('"seconds": 1.5', '"seconds": NaN', "Line 11 of"),
        ('"ms": 0.01', '"ms": []', "is damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, old, new, message):
    (file := tmp_path / "bad").write_text(RECORDING.read_text().replace(old, new))
    result = report(file)
    assert (result.exit_code, message in result.stderr, str(file) in result.stderr) == (1, True, True)


def test_it_says_how_to_record_and_never_writes_over_a_recording(tmp_path):
    assert "RAYCOMPILE_RECORD=on" in report(tmp_path).stderr
    copy = Path(shutil.copy(RECORDING, tmp_path))
    assert report(copy, "--html", copy).exit_code == 1
    assert copy.read_text() == RECORDING.read_text()


def test_a_recording_whose_first_write_failed_is_not_begun_in_the_middle(tmp_path, warnings_given):
    (folder := tmp_path / "runs").touch()
    recorder.use(str(folder))
    recorder.flush()
    folder.unlink()
    recorder.add("wait", "builds", 1.0)
    recorder.flush()
    assert ["without recording" in warning for warning in warnings_given()] == [True]
    assert not folder.exists()


def test_a_folder_gives_all_ranks_of_its_newest_job_and_names_the_slowest(tmp_path):
    first, *events = RECORDING.read_text().splitlines()
    longer = {"kind": "step", "name": "loss", "end": 30, "seconds": 5, "depth": 0}
    for age, (job, rank, more) in enumerate(
        [("new", 0, []), ("new", 1, [longer]), ("new", 1, []), ("old", 2, [])]
    ):
        header = json.dumps(json.loads(first) | {"job": job, "rank": rank})
        (file := tmp_path / f"{age}.raycompile.jsonl").write_text(
            "\n".join([header, *events, *map(json.dumps, more), ""])
        )
        os.utime(file, (100 - age, 100 - age))
    found = json.loads(report(tmp_path, "--json").stdout)
    assert [(it["rank"], it["compile_seconds"]) for it in found["ranks"]] == [(0, 8), (1, 13)]
    assert (found["about"]["rank"], list(found["lanes"])[:2]) == (1, ["driver of rank 0", "driver of rank 1"])
    shown = " ".join(report(tmp_path).stdout.split())
    assert ("5.0 s sooner" in shown, "The others waited" in shown) == (True, True)
