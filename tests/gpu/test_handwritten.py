"""Kernels that the program launches itself, on a real GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import raycompile

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _double_and_sum(x, total, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = 2 * tl.load(x + places, places < n, 0.0)
    tl.store(x + places, values, places < n)
    tl.atomic_add(total, tl.sum(values))


def new_autotuner():
    configs = [triton.Config({"BLOCK": 2**it}) for it in range(5, 11)]
    tuner = triton.autotune(configs, ["n"], restore_value=["x"], reset_to_zero=["total"])
    kernel = tuner(triton.jit(_double_and_sum.fn))
    return lambda x, total: kernel[lambda it: (triton.cdiv(len(x), it["BLOCK"]),)](x, total, len(x))


@pytest.fixture
def new_node(on_cluster, new_machine, monkeypatch, tmp_path_factory):
    """Returns a function that launches an autotuner which has loaded nothing."""

    def start():
        new_machine()
        monkeypatch.setenv("TRITON_CACHE_DIR", os.fspath(tmp_path_factory.mktemp("triton")))
        raycompile.enable()
        return new_autotuner()

    return start


def check(launch):
    launch(x := torch.ones(5000, device="cuda"), total := torch.zeros((), device="cuda"))
    assert_close((x.unique().tolist(), total.item()), ([2.0], 10_000.0))


def test_actors_build_the_configs_and_a_new_node_finds_the_winner(new_node, monkeypatch):
    monkeypatch.setattr("raycompile.tuning.gpu_load.is_shared", lambda: False)  # Other tests may be running.
    check(new_node())
    assert (raycompile.stats().compiled_remote, raycompile.stats().fallback_reasons) == (6, {})
    check(new_node())
    stats = raycompile.stats()
    assert (stats.compiled_remote, stats.compiled_local, stats.benchmarked_local) == (0, 0, 0)


def test_a_first_launch_from_autograds_thread(new_node):
    launch, x = new_node(), torch.ones(1, device="cuda", requires_grad=True)
    (y := x * 2).register_hook(lambda _: check(launch))
    y.backward()
    assert raycompile.stats().compiled_remote == 6


def test_a_first_launch_during_a_capture(new_node):
    new_node()
    x, total = torch.ones(64, device="cuda"), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        triton.jit(_double_and_sum.fn)[(1,)](x, total, 64, 64)
    graph.replay()
    assert (total.item(), raycompile.stats().compiled_remote) == (128, 1)


RANK = """
import json, raycompile
from tests.gpu.test_handwritten import check, new_autotuner
raycompile.enable()
check(new_autotuner())
print(json.dumps(vars(raycompile.stats())))
"""


def test_four_processes_on_one_gpu_build_each_config_once(cluster, tmp_path):
    env = os.environ | {"RAYCOMPILE_ADDRESS": cluster.address, "RAYCOMPILE_FALLBACK": "0"}
    env |= {"RAYCOMPILE_WORKER_WAIT_S": "120", "TORCH_COMPILE_CACHE_KEY_TAG": tmp_path.name}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK],
            env=env | {"TRITON_CACHE_DIR": f"{tmp_path}/{rank}"},
            stdout=subprocess.PIPE,
        )
        for rank in range(4)
    ]
    stats = [json.loads(it.communicate()[0]) for it in ranks]
    assert [sum(it[name] for it in stats) for name in ("compiled_remote", "compiled_local")] == [6, 0]
