"""Pieces that are sent while Dynamo still traces the rest of the model."""

import time

import pytest
import torch
import transformers as hf
from torch._dynamo.comptime import comptime

import raycompile
from raycompile.client.ticket import Build, BuildInProcessError
from raycompile.frontend.warmup import first_layers
from raycompile.graph.remote.early_jobs import EarlyJobs
from raycompile.graph.remote.sent_job import SentJob
from raycompile.jobs.archive import Destination
from raycompile.jobs.protocol import Priority
from tests.support.checks import assert_all_built_by_actors
from tests.support.cluster import eventually
from tests.support.families import SIZES, tokens
from tests.support.pieces import Stack, assert_matches_eager, counts
from tests.support.ranks import as_rank

pytestmark = pytest.mark.usefixtures("on_cluster")

DEPTH = 12


@pytest.fixture
def guessed(monkeypatch):
    """Each job that is sent on a guess, by its key."""
    jobs, send = {}, EarlyJobs._send
    monkeypatch.setattr(EarlyJobs, "_send", lambda *args: jobs.setdefault(args[-1].key, send(*args)))
    raycompile.configure(pieces="on")
    return jobs


@pytest.fixture
def layer(guessed, monkeypatch):
    """For a `Stack`. In the last one, Dynamo waits for the actors, as if there were many more."""
    monkeypatch.setattr(first_layers, "NODES_FOR_A_GUESS", (7, 24, 60))

    def wait_for_the_actors(_):
        eventually(lambda: all(it.build.done() for it in guessed.values()), 120)
        time.sleep(0.3)  # A future is done before its callbacks have run.

    def layer(stack, index, x):
        if index == DEPTH - 1:
            comptime(wait_for_the_actors)
        return x + (x @ stack.weights[index]).tanh()

    return layer


@pytest.fixture
def cancelled(monkeypatch):
    jobs, cancel = set(), SentJob.cancel
    monkeypatch.setattr(SentJob, "cancel", lambda sent: jobs.add(sent) or cancel(sent))
    return jobs


def named(model, **how):
    return torch.compile(model, backend="raycompile", **how)


def batch():
    return [torch.randn(4, 8)]


def taken(guessed):
    """The stages of those that pieces have taken over, which gives them the piece's name."""
    return sorted(it.job.build.stage for it in guessed.values() if "guessed" not in it.job.name)


@pytest.mark.parametrize("way", [named, torch.compile])
def test_each_stage_is_sent_once_and_before_the_backend_is_called(layer, guessed, sent_graph_jobs, way):
    if way is not named:
        raycompile.enable()
    assert_matches_eager(Stack(layer, DEPTH), way, batch(), batch())
    assert counts() == (3, DEPTH - 1)
    assert taken(guessed) == sorted(["trace", "forward", "backward"] * 2)
    assert len(sent_graph_jobs) == len({it.key for it in sent_graph_jobs}) == 9
    assert (raycompile.stats().graphs_remote, raycompile.stats().deduplicated) == (3, 0)
    assert_all_built_by_actors()


def test_a_wrong_guess_is_dropped(layer, guessed, cancelled):
    class AllStates(Stack):
        """Its first layers do not show that their products are results too."""

        def forward(self, x):
            products = []
            for index in range(DEPTH):
                products.append(product := x @ self.weights[index])
                x = self.layer(self, index, product.sin() + x)
            return x, products

    assert_matches_eager(AllStates(layer, DEPTH), named, batch(), atol=1e-3, rtol=1e-3)
    assert guessed
    assert "trace" not in taken(guessed)
    assert set(guessed.values()) <= cancelled
    assert raycompile.stats().graphs_remote <= raycompile.stats().pieces_compiled
    assert_all_built_by_actors()


def test_a_guess_within_other_modes_leaves_them_as_they_are(layer, guessed):
    class Frozen(Stack):
        def forward(self, x):
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                for index in range(DEPTH):
                    x = self.layer(self, index, x)
                last = x @ self.weights[0]
            return self.first(x), last

    assert_matches_eager(Frozen(layer, DEPTH), named, batch(), atol=0.1, rtol=0.1)
    assert "forward" in taken(guessed)
    assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)
    assert_all_built_by_actors()


def test_a_job_that_has_failed_meanwhile_is_sent_anew(layer, guessed, monkeypatch, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("job")

    def send_while_the_cluster_is_down(sent, job, send=SentJob._send):
        if not sent._is_guess:
            return send(sent, job)
        request = sent._compilation.builds.request(
            job, Destination(str(tmp_path), ()), Priority.NEEDED, False
        )
        (failed := Build(request)).set_exception(BuildInProcessError("no_cluster"))
        return failed

    monkeypatch.setattr(SentJob, "_send", send_while_the_cluster_is_down)
    assert_matches_eager(Stack(layer, DEPTH), named, batch())
    assert guessed
    assert taken(guessed) == []
    assert_all_built_by_actors()


@pytest.mark.slow
def test_nothing_is_sent_for_pieces_in_the_local_cache(layer, guessed):
    raycompile.configure(store_mode="off")
    for is_cold in (True, False):
        guessed.clear(), torch.compiler.reset()
        assert_matches_eager(Stack(layer, DEPTH), named, batch())
        assert bool(guessed) == is_cold


@pytest.mark.slow
def test_under_ddp_the_guess_has_the_buckets_cuts(layer, guessed, monkeypatch):
    """By itself, `auto` would put several of these layers into a piece."""
    monkeypatch.setattr("raycompile.cut.plan.LEAST_EFFORT", 0)
    monkeypatch.setattr("raycompile.cut.plan._LEAST_SAVED_BY_A_RUN", 0)
    raycompile.configure(pieces="auto")
    with as_rank(0):
        model = torch.nn.parallel.DistributedDataParallel(Stack(layer, DEPTH, 512), bucket_cap_mb=1)
        named(model)(torch.randn(4, 512))
    assert "forward" in taken(guessed)
    assert_all_built_by_actors()


def test_an_error_in_a_later_layer_ends_the_jobs(layer, guessed, cancelled):
    def failing(stack, index, x):
        return layer(stack, index, x) if index < DEPTH - 2 else x @ x

    with pytest.raises(RuntimeError, match="reduction dim"):
        named(Stack(failing, DEPTH))(*batch())
    assert guessed
    assert set(guessed.values()) <= cancelled


@pytest.mark.slow
def test_nothing_is_guessed_for_dynamic_sizes_or_a_frame_that_the_store_has(layer, guessed, new_machine):
    assert_matches_eager(Stack(layer, DEPTH), named, batch())
    assert guessed
    guessed.clear()
    new_machine()
    raycompile.configure(pieces="on")
    assert_matches_eager(Stack(layer, DEPTH), named, batch())
    new_machine()
    raycompile.configure(pieces="on")
    assert_matches_eager(Stack(layer, DEPTH), lambda it: named(it, dynamic=True), batch())
    assert guessed == {}


@pytest.mark.slow
def test_a_llamas_first_middle_and_last_layers_are_guessed(guessed):
    config = hf.LlamaConfig(**SIZES | {"num_hidden_layers": DEPTH}, intermediate_size=64, use_cache=False)
    assert_matches_eager(hf.LlamaForCausalLM(config), named, tokens())
    traced = [it.job.name for it in guessed.values() if it.job.build.stage == "trace"]
    assert len(traced) >= 3
    assert not [it for it in traced if "guessed" in it]
    assert any(f"used {DEPTH - 1}x" in it for it in traced)
    assert_all_built_by_actors()
