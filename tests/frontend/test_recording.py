"""Recordings of real compiles, and PyTorch's own tools beside them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import get_compilation_metrics
from torch._inductor.utils import run_and_get_code

import raycompile
from raycompile.report import debug_log, read_recording
from tests.support import fake_gpu, kernels
from tests.support.checks import assert_all_built_by_actors
from tests.support.fake_timing import TimingLog

pytestmark = pytest.mark.usefixtures("on_cluster")


@pytest.fixture
def recorded(tmp_path):
    raycompile.configure(record=tmp_path / "recordings")
    return lambda: read_recording.read(*read_recording.find(tmp_path / "recordings"))


def test_training_has_both_graphs_each_build_and_what_was_waited_for(recorded):
    kernels.gradients(torch.compile(kernels.mlp(), backend="raycompile"), torch.randn(32, 64))
    report = recorded()
    steps = [
        (span.name.partition(" graph")[0], span.depth)
        for span in report.lanes["driver"]
        if span.kind == "step"
    ]
    assert steps == [("_MLP", 0), ("forward", 1), ("backward", 0)]
    builds = [span for lane, spans in report.lanes.items() if lane.startswith("compile-") for span in spans]
    assert len(builds) == report.counts["compiled_remote"] == raycompile.stats().compiled_remote > 1
    assert all(span.name.startswith("cpp_fused") for span in builds)
    assert 0 < report.waits["builds"] < report.compile_seconds
    assert [tuple(graph["bytes"]) for graph in report.memory] == [read_recording.ORDERS] * 2


def test_tuning_has_its_actors_lane_and_its_winners(fake_h100, cluster, recorded):
    TimingLog(cluster.folder).reset()
    fake_gpu.tune_only({"coordinate_descent_tuning": True, "epilogue_fusion": False})
    report = recorded()
    (timings,) = (spans for lane, spans in report.lanes.items() if lane.startswith("tuning-"))
    assert len(timings) == raycompile.stats().benchmarked_remote
    gemm, pointwise = sorted(report.winners, key=lambda winner: winner["name"])
    assert (gemm["name"], gemm["candidates"], gemm["winner"][:9]) == ("mm(64x64, 64x64)", 4, "triton_mm")
    assert pointwise["winner"].startswith("XBLOCK=32, num_warps=2")
    assert report.waits["tuning"] > 0


def test_with_reordering_off_memory_is_estimated_and_the_code_stays(fake_h100, recorded, empty_caches):
    def wide(x, *weights):
        for part in [weight @ weight for weight in weights]:
            x = x @ part
        return x

    def calls(**options):
        empty_caches()
        _, (code,) = run_and_get_code(
            fake_gpu.compile_only, wide, *[(256, 256)] * 6, options={**options, "reorder_for_locality": False}
        )
        return code.partition("def call(")[2]

    calls(reorder_for_peak_memory=True)
    watched = calls(reorder_for_peak_memory=False)
    on, off = recorded().memory
    assert (on["is_reordered"], off["is_reordered"], off["bytes"]) == (True, False, on["bytes"])
    assert on["bytes"]["lpmf"] < on["bytes"]["original"]
    assert watched == calls(reorder_for_peak_memory=False, **{"raycompile.record": "off"})


def test_a_folder_that_cannot_be_written_costs_one_warning(fake_h100, warnings_given):
    fake_gpu.compile_only(kernels.pointwise, (4096,), options={"raycompile.record": "/proc/none"})
    assert ["without recording" in warning for warning in warnings_given()] == [True]
    assert_all_built_by_actors()


def test_torchs_metrics_and_logs_see_our_builds(fake_h100, caplog):
    torch._logging.set_logs(kernel_code=True)
    logger = torch._logging.getArtifactLogger("torch._inductor.async_compile", "kernel_code")
    logger.addHandler(caplog.handler)
    try:
        fake_gpu.compile_only(kernels.two_kernels, (64, 512), (4096,))
    finally:
        logger.removeHandler(caplog.handler)
        torch._logging.set_logs()
    assert "triton_poi_fused" in caplog.text
    metrics = get_compilation_metrics()[-1]
    times = dict(json.loads(metrics.triton_kernel_compile_times_us))
    assert set(times) == {name for name, _ in raycompile.stats().slowest}
    assert all(times.values())
    assert metrics.feature_usage["parallel_compile_post_warmup"] is True
    assert metrics.inductor_cumulative_compile_time_us > metrics.triton_compile_time_us > 0


@pytest.mark.any_torch
@pytest.mark.slow
def test_tlparse_reads_torchs_trace(cluster, tmp_path):
    script = "import torch; torch.compile(lambda x: x.sin(), backend='raycompile')(torch.ones(64))"
    env = {
        "TORCH_TRACE": str(tmp_path / "trace"),
        "RAYCOMPILE_ADDRESS": cluster.address,
        "RAYCOMPILE_FALLBACK": "0",
    }
    subprocess.run([sys.executable, "-c", script], env=os.environ | env, check=True)
    (log,) = (tmp_path / "trace").iterdir()
    tlparse = Path(sys.executable).with_name("tlparse")
    subprocess.run([tlparse, log, "--no-browser", "-o", tmp_path / "out"], check=True)
    assert list((tmp_path / "out").glob("*/inductor_output_code*"))
    events = {event["name"] for event in json.loads((tmp_path / "out/chromium_events.json").read_text())}
    assert {"dynamo", "inductor_compile", "async_compile.wait"} <= events


def test_a_graph_break_is_no_failure_and_the_debug_setting_prints_the_log(capfd, caplog):
    def broken(x):
        print(end="")
        return x + 1

    def only_breaks(x):
        for _ in range(2):
            x = broken(x)
        return x

    with caplog.at_level("INFO", "raycompile"), mock.patch("raycompile.report.progress._SHOW_AFTER_S", 0):
        torch.compile(only_breaks, backend="raycompile")(torch.ones(8))
    assert ("compiled" in caplog.text, "gave up" in caplog.text) == (True, False)
    try:
        with mock.patch.object(debug_log._handler, "stream", sys.stderr):
            torch.compile(torch.sin, backend="raycompile", options={"raycompile.debug": True})(torch.ones(8))
        assert "rank 0 raycompile" in capfd.readouterr().err
    finally:
        debug_log.show(False)
