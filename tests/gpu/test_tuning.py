"""Tuning actors on a real GPU."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.testing import assert_close

import raycompile
from raycompile.tuning import gpu_load
from tests.support import kernels
from tests.support.checks import assert_all_built_by_actors
from tests.support.cluster import eventually, named, send

pytestmark = pytest.mark.usefixtures("on_cluster")

GEMM = {"max_autotune_gemm": True, "test_configs.max_mm_configs": 8}


def tune_a_gemm():
    a, b = (torch.randn(512, 512, device="cuda", dtype=torch.float16) for _ in range(2))
    result = torch.compile(kernels.matmul_relu, backend="raycompile", options=GEMM)(a, b)
    assert_close(result, kernels.matmul_relu(a, b), atol=5e-2, rtol=1e-2)
    return raycompile.stats()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a @ b, [(4, 128, 128), (4, 128, 128)]),
        (lambda a, b: (a + 1) @ b, [(256, 128), (128, 256)]),
        (lambda x, w, b: torch.conv2d(x, w, b, padding=1).relu(), [(8, 32, 32, 32), (32, 32, 3, 3), (32,)]),
    ],
    ids=["bmm", "prologue", "convolution"],
)
def test_other_templates_are_timed_by_the_actor_too(warnings_given, function, shapes):
    inputs = [torch.randn(shape, device="cuda", dtype=torch.float16) for shape in shapes]
    result = torch.compile(function, backend="raycompile", options=GEMM)(*inputs)
    assert_close(result, function(*inputs), atol=1e-1, rtol=1e-2)
    assert_all_built_by_actors(3)
    stats = raycompile.stats()
    assert (stats.benchmarked_local, warnings_given()) == (0, [])
    assert stats.benchmarked_remote >= 4


@pytest.mark.parametrize(
    ("fault", "words"), [("ILLEGAL_ACCESS", "illegal memory access"), ("HANG", "longer than 4 s")]
)
def test_a_bad_candidate_never_reaches_this_context(warnings_given, fault, words):
    from tests.support import candidates

    x = torch.randn(candidates.SIZE, device="cuda")
    options = {"max_autotune_gemm": True, "max_autotune_subproc_result_timeout_seconds": 4.0}
    compiled = torch.compile(candidates.doubled, backend="raycompile", options=options)
    assert_close(compiled(x, getattr(candidates, fault)), x * 2)
    (warning,) = warnings_given()
    assert words in warning
    assert (raycompile.stats().benchmarked_remote, raycompile.stats().benchmarked_local) == (3, 0)


def test_a_killed_tuning_actor_costs_no_candidate(cluster, warnings_given):
    killed = []

    def kill_it():
        eventually(
            lambda: [
                actor for actor in cluster.processes("ray::TuningActor") if len(actor.children(True)) > 1
            ],
            200,
        )
        killed.extend(cluster.processes("ray::TuningActor"))
        send(killed, signal.SIGKILL)

    threading.Thread(target=kill_it, daemon=True).start()
    stats = tune_a_gemm()
    assert killed
    assert (stats.benchmarked_local, warnings_given()) == (0, [])
    assert stats.benchmarked_remote >= 9


def test_no_context_is_left_when_the_compiled_function_returns(cluster):
    assert tune_a_gemm().benchmarked_remote >= 9
    (actor,) = cluster.processes("ray::TuningActor")
    (host,) = named(actor.children(recursive=True), "raycompile.workers.main")
    assert not [file for file in os.scandir(f"/proc/{host.pid}/fd") if "nvidia" in os.readlink(file)]


def test_flex_attention_is_timed_here_for_its_graph_actor(every_graph_is_sent):
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (torch.randn(2, 4, 256, 64, device="cuda", dtype=torch.float16) for _ in range(3))
    result = torch.compile(flex_attention, backend="raycompile", options={"max_autotune": True})(q, k, v)
    assert_close(result, torch.nn.functional.scaled_dot_product_attention(q, k, v), atol=5e-3, rtol=1e-2)
    stats = raycompile.stats()
    assert stats.fallback_reasons.keys() - {"graph_traces_user_code"} == {"needs_real_inputs"}
    assert stats.graphs_remote == 1
    assert stats.compiled_local == 0
    assert stats.benchmarked_local > 1


def test_tuning_from_a_ray_actor_that_holds_the_only_gpu(new_cluster):
    script = f"""
import os, ray
env = {{"PYTHONPATH": os.getcwd() + ":" + os.environ.get("PYTHONPATH", ""), "RAYCOMPILE_FALLBACK": "0"}}
ray.init({new_cluster(4, "--num-gpus=1").address!r}, runtime_env={{"env_vars": env}})
@ray.remote(num_gpus=1)
class Trainer:
    def train(self):
        from tests.gpu.test_tuning import tune_a_gemm
        return tune_a_gemm()
stats = ray.get(Trainer.remote().train.remote())
assert stats.benchmarked_remote >= 9 and not stats.benchmarked_local, stats
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_pause_in_this_process_is_not_taken_for_another_process(monkeypatch):
    spin, pauses = torch.cuda._sleep, itertools.cycle([0, 0, 0, 0.005])
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: (time.sleep(next(pauses)), spin(cycles)))
    eventually(lambda: not any(gpu_load.is_shared() for _ in range(5)))


def test_another_process_on_the_gpu_is_noticed():
    eventually(lambda: not any(gpu_load.is_shared() for _ in range(5)))
    load = "import torch\nx = torch.randn(8192, 8192, device='cuda')\n"
    load += "x @ x; print(flush=True)\nwhile True: x @ x"
    with subprocess.Popen([sys.executable, "-c", load], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            assert sum(gpu_load.is_shared() for _ in range(10)) >= 8
        finally:
            other.kill()
