"""A real model with default settings, through each way in, on a cluster with cores to spare."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import LocalCluster

PROGRAM = """
import dataclasses, json, os, sys
import torch, transformers as hf
import raycompile
from raycompile.report.counters import counters

way, *graphs = sys.argv[1:]
if way == "enable":
    raycompile.enable()
torch.manual_seed(0)
sizes = dict(hidden_size=256, intermediate_size=768, num_attention_heads=4, vocab_size=99)
layers = int(os.environ.get("LAYERS", 4))
model = hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes))
tokens, found = torch.randint(99, (8, 64)), []
for graph in graphs:
    # This option changes nothing but the keys, so each graph is new and its kernels are not.
    options = {"max_fusion_size": 64 + int(graph)}
    backend = "raycompile" if way == "named" else "inductor"
    with torch.no_grad():
        output = torch.compile(model, backend=backend, options=options)(tokens)
        torch.testing.assert_close(output[0], model(tokens)[0], atol=1e-4, rtol=1e-3)
        raycompile.wait()
    found.append(dataclasses.asdict(raycompile.stats()))
    torch.compiler.reset(), counters.reset()
print(json.dumps(found))
"""

WAYS = {
    "named": ([], {}),
    "enable": ([], {}),
    "variable": ([], {"RAYCOMPILE_ENABLE": "1"}),
    "command": ([Path(sys.executable).with_name("raycompile"), "run"], {}),
}

# The driver does a job itself when that is sooner than waiting, which on a loaded machine it may be.
TAKEN_BACK = {"cluster_busy", "no_worker_yet"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs the program on a new node. The actors are warm, and the store has graph 0."""
    with LocalCluster(cpus=4) as cluster:

        def run(way, *graphs, **env):
            launcher, variables = WAYS[way]
            own = {
                "RAYCOMPILE_ADDRESS": cluster.address,
                "TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("node")),
            }
            done = subprocess.run(
                [*launcher, sys.executable, "-c", PROGRAM, way, *map(str, graphs)],
                env=os.environ | cluster.client_env | own | variables | env,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr[-6000:]
            sys.stderr.write(done.stderr)
            return json.loads(done.stdout)

        run("named", 0, RAYCOMPILE_WORKER_WAIT_S="120")
        yield run


def assert_from_the_store(stats):
    assert (stats["graph_cache_hits"] >= 3, stats["miss_reasons"]) == (True, {}), stats
    assert (stats["graphs_remote"], stats["compiled_remote"], stats["compiled_local"]) == (0, 0, 0), stats


@pytest.mark.parametrize("way", WAYS)
def test_it_finds_the_stores_graph_and_sends_a_new_one_in_pieces(run, way):
    stored, new = run(way, 0, 1 + list(WAYS).index(way))
    assert_from_the_store(stored)
    for stats in (stored, new):
        assert (stats["pieces_compiled"], stats["pieces_reused"], stats["whole_reasons"]) == (3, 2, {})
        assert stats["fallback_reasons"].keys() <= TAKEN_BACK
    assert new["graphs_remote"] >= 1


def test_the_command_works_in_the_background_and_fills_the_store_for_the_foreground(run):
    (deferred,) = run("command", 9, RAYCOMPILE_BACKGROUND="1")
    assert (deferred["eager_calls"], deferred["graphs_remote"] >= 1) == (1, True), deferred
    assert_from_the_store(*run("named", 9))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["named", "command"])
def test_a_deep_models_layers_are_sent_while_dynamo_traces(run, way, capsys):
    (stats,) = run(way, 20 + list(WAYS).index(way), LAYERS="48", RAYCOMPILE_DEBUG="1")
    assert re.search(r"\(used 4\dx\), trace was sent while Dynamo traced", capsys.readouterr().err)
    assert stats["fallback_reasons"].keys() <= TAKEN_BACK
