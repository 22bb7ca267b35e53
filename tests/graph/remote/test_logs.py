"""What torch says on a graph actor is shown in the user's process."""

import json
import os
import subprocess
import sys

import pytest
import torch

import raycompile

PROGRAM = """
import raycompile, torch
from raycompile.graph import placement

placement.LEAST_S_IF_ASKED_FOR = 0
torch.compile(lambda x: x.sin().sum(), backend="raycompile")(torch.randn(9, requires_grad=True)).backward()
assert (raycompile.stats().graphs_ahead, raycompile.stats().fallback_reasons) == (1, {})
"""


@pytest.mark.slow
def test_torch_logs_and_torch_trace(cluster, empty_caches, tmp_path):
    env = {"TORCH_LOGS": "aot_graphs,post_grad_graphs,output_code", "TORCH_TRACE": str(tmp_path)}
    env |= {"RAYCOMPILE_ADDRESS": cluster.address, "RAYCOMPILE_WORKER_WAIT_S": "120"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    expected = {"===== Forward graph": 1, "===== Backward graph": 1, "AFTER POST GRAD": 2, "Output code:": 2}
    assert {it: done.stderr.count(it) for it in expected} == expected

    (trace,) = tmp_path.glob("*.log")
    lines = [it for it in trace.read_text().splitlines() if not it.startswith("\t")]
    records = [json.loads(it.partition("] ")[2]) for it in lines]
    for name in ("aot_forward_graph", "aot_backward_graph", "inductor_output_code"):
        assert {it["frame_id"] for it in records if name in it} == {0}
    assert "before_post_grad_graph" in {it["artifact"]["name"] for it in records if "artifact" in it}


@pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")
@pytest.mark.slow
def test_a_warning_comes_back():
    with pytest.warns(UserWarning, match="does not support code generation for complex"):
        torch.compile(lambda x: x.sin().abs() + 1, backend="raycompile")(torch.randn(9, dtype=torch.cfloat))
    assert raycompile.stats().graphs_remote == 1
