"""What Ray's own dashboard and metrics show. `make test EXTRA=dashboard` installs them."""

import contextlib
import json
import os
import re
import urllib.request

import pytest

from tests.support.cluster import eventually, free_port


def get(port, path):
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with (
        contextlib.suppress(OSError),
        opener.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", None, headers)) as page,
    ):
        return page.read().decode()
    return ""


def test_counters_are_metrics_and_actors_have_names(tiny_jobs, new_cluster):
    pytest.importorskip("opencensus", reason="needs ray[default]")
    metrics, dashboard = free_port(), free_port()
    options = [
        "--include-dashboard=true",
        f"--dashboard-port={dashboard}",
        f"--metrics-export-port={metrics}",
    ]
    tiny_jobs.address = new_cluster(1, *options, env={"RAY_metrics_report_interval_ms": "500"}).address
    tiny_jobs.submit(1).result(120)
    tiny_jobs.submit(2, '[ -z "$TEST_NODE" ] || exit 1', fallback=True).result(120)

    def names():
        actors = json.loads(get(dashboard, "/logical/actors"))["data"]["actors"]
        return {actor["reprName"] for actor in actors.values()}

    eventually(lambda: names() >= {"raycompile coordinator", "raycompile store", "raycompile compile-0"})
    for line in (
        r"compiled_remote_total{.*} 1",
        r'fallbacks_total{.*reason="worker_failed".*} 1',
        r"clients{.*} 1",
    ):
        eventually(lambda line=line: re.search(rf"(?m)^ray_raycompile_{line}", get(metrics, "/metrics")))
