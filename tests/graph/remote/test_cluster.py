"""Graph jobs among several nodes and ranks, and when parts of the cluster die."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import raycompile
from raycompile.graph.remote import results
from raycompile.graph.remote.sent_job import SentJob
from raycompile.jobs.protocol import Progress, Started
from tests.support import kernels
from tests.support.checks import assert_all_built_by_actors
from tests.support.cluster import can_hide_folders, eventually, free_port, padded_results, send
from tests.support.families import FAMILIES
from tests.support.pieces import Stack, assert_matches_eager, residual

pytestmark = [pytest.mark.usefixtures("empty_caches", "every_graph_is_sent"), pytest.mark.any_torch]


def ours(function):
    return torch.compile(function, backend="raycompile")


def train_a_layer():
    make, make_inputs = FAMILIES["gpt2"]
    assert_matches_eager(make().eval(), ours, make_inputs(), make_inputs(), atol=1e-4, rtol=1e-3)


def forks(owner):
    """The running graph jobs on a node or cluster. Above each are the template and its parent."""
    family = owner.processes("raycompile.workers.template")
    return [it for it in family if sum(parent in family for parent in it.parents()) == 2]


@pytest.fixture
def on_notice(monkeypatch):
    """Returns a function that has `act` called on a thread, for the first `times` notices of a kind."""

    def install(kind, act, times=1):
        original, threads = SentJob._on_notice, []

        def watch(graph, notice):
            if isinstance(notice, kind) and len(threads) < times:
                threads.append(threading.Thread(target=act, daemon=True))
                threads[-1].start()
            original(graph, notice)

        monkeypatch.setattr(SentJob, "_on_notice", watch)

    return install


@pytest.mark.skipif(not can_hide_folders(), reason="needs mount namespaces")
def test_nodes_that_share_no_folder_with_the_driver(new_cluster, tmp_path_factory):
    """Each has one CPU, which a graph actor must leave to the kernels."""
    cluster, hidden = new_cluster(0), [tmp_path_factory.getbasetemp(), Path(raycompile.__file__).parent]
    nodes = [cluster.add_node(1, hidden=hidden) for _ in range(2)]
    assert not any(os.listdir(f"/proc/{nodes[0].processes()[0].pid}/root{folder}") for folder in hidden)
    raycompile.configure(address=cluster.address, fallback=False, worker_wait_s=120, pieces="on")
    assert_matches_eager(Stack(residual), ours, [torch.randn(4, 8)], [torch.randn(4, 8)])
    assert raycompile.stats().graphs_remote == 3
    assert_all_built_by_actors()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["actor", "node", "coordinator"])
def test_a_death_in_mid_compile_costs_only_time(new_cluster, on_notice, victim):
    cluster = new_cluster(0)
    nodes = [cluster.add_node(1) for _ in range(2)]

    def kill():
        node = eventually(lambda: next(filter(forks, nodes), None))
        if victim == "node":
            node.kill()
        elif victim == "actor":
            send(node.processes("ray::CompileActor"), signal.SIGKILL)
        else:
            send(cluster.processes("ray::Coordinator"), signal.SIGKILL)

    on_notice(Progress, kill)
    raycompile.configure(address=cluster.address, fallback=False, worker_wait_s=120)
    train_a_layer()
    stats = raycompile.stats()
    assert stats.retries >= 1
    assert (stats.graphs_remote, stats.compiled_local, stats.fallback_reasons) == (1, 0, {})


@pytest.mark.slow
def test_a_graph_that_crashes_every_actor_is_named_and_can_be_replayed(
    new_cluster, on_notice, command, warnings_given
):
    cluster = new_cluster(2)
    on_notice(Started, lambda: send(eventually(lambda: forks(cluster)), signal.SIGSEGV), times=6)
    raycompile.configure(address=cluster.address, fallback=False, worker_wait_s=120)
    with pytest.raises(Exception, match=r"(?s)graph 0/0 of GPT2Model.*crashed.*signal 11") as raised:
        train_a_layer()
    error = raised.value.inner_exception
    assert isinstance(error, BrokenProcessPool)
    replayed = command(*shlex.split(re.search(r"raycompile (replay .*)", str(error))[1]))
    assert replayed.stdout.startswith("Built graph 0/0"), replayed.stderr

    torch.compiler.reset()
    raycompile.configure(fallback=True)
    train_a_layer()
    assert raycompile.stats().fallback_reasons == {"worker_crashed": 1}
    assert "raycompile replay" in warnings_given()[-1]


@pytest.mark.slow
def test_a_graph_that_hangs_is_compiled_here(new_cluster, on_notice):
    cluster = new_cluster(2)
    on_notice(Progress, lambda: send(forks(cluster), signal.SIGSTOP))
    raycompile.configure(address=cluster.address, fallback=False, worker_wait_s=120, compile_timeout_s=25)
    train_a_layer()
    assert raycompile.stats().fallback_reasons == {"worker_timed_out": 1}
    eventually(lambda: not forks(cluster))


@pytest.mark.slow
def test_a_result_of_100_mb_arrives(new_cluster, monkeypatch):
    sizes, take = [], SentJob._take_result

    def measure(sent):
        sizes.append(Path(sent.build.request.destination.folder, results.FILE).stat().st_size)
        take(sent)

    monkeypatch.setattr(SentJob, "_take_result", measure)
    raycompile.configure(
        address=new_cluster(1, env=padded_results(10**8)).address, fallback=False, worker_wait_s=120
    )
    assert_close(ours(kernels.pointwise)(x := torch.randn(8)), kernels.pointwise(x))
    assert sizes[0] > 10**8
    assert raycompile.stats().graphs_remote == 1
    assert_all_built_by_actors()


@pytest.mark.slow
def test_with_no_cluster_the_graph_is_compiled_here():
    raycompile.configure(address=f"127.0.0.1:{free_port()}", worker_wait_s=1)
    assert_close(ours(kernels.pointwise)(x := torch.randn(8)), kernels.pointwise(x))
    assert raycompile.stats().fallback_reasons == {"no_cluster": 2}  # The graph, and then its kernel.


def test_with_no_spare_core_no_graph_is_sent(cluster, monkeypatch):
    monkeypatch.setattr("raycompile.graph.placement._has_spare_cores", lambda _: False)
    raycompile.configure(address=cluster.address)
    assert_close(ours(kernels.pointwise)(x := torch.randn(8)), kernels.pointwise(x))
    assert (raycompile.stats().graphs_remote, raycompile.stats().fallback_reasons["no_spare_core"]) == (0, 1)


_RANK = """
import json, sys, torch, raycompile
from tests.support.pieces import Stack, assert_matches_eager, residual
print(flush=True); input()
assert_matches_eager(Stack(residual), lambda it: torch.compile(it, backend="raycompile"), [torch.randn(4, 8)])
print(json.dumps(vars(raycompile.stats())))
"""


@pytest.mark.slow
def test_eight_ranks_compile_each_piece_once(cluster, tmp_path):
    settings = {"ADDRESS": cluster.address, "FALLBACK": "0", "WORKER_WAIT_S": "300", "PIECES": "on"}
    env = os.environ | {f"RAYCOMPILE_{name}": value for name, value in settings.items()}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", _RANK],
            env=env | {"RANK": str(rank), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / str(rank))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(8)
    ]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    stats = [json.loads(rank.communicate(timeout=400)[0]) for rank in ranks]
    assert sum(it["graphs_remote"] for it in stats) == 3
    assert [(it["pieces_compiled"], it["fallback_reasons"]) for it in stats] == [(3, {})] * 8
