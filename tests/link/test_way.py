"""Pieces through Inductor and the cluster, as users get them."""

import json
import threading
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch._inductor.graph import GraphLowering
from torch.testing import assert_close

import raycompile
from raycompile.graph.aten import AtenGraph
from raycompile.graph.remote.sent_job import SentJob
from raycompile.link import linker
from tests.support.checks import assert_all_built_by_actors
from tests.support.families import DEEP_FAMILIES
from tests.support.pieces import Stack, assert_matches_eager, counts, residual, without_codegen
from tests.support.ranks import as_rank

pytestmark = pytest.mark.usefixtures("on_cluster")


def in_pieces(model, **how):
    return torch.compile(model, backend="raycompile", options={"raycompile.pieces": "on"}, **how)


def batch(rows=4):
    return [torch.randn(rows, 8)]


def test_a_model_of_another_depth_finds_its_pieces_in_the_store(new_machine, tmp_path, command):
    raycompile.configure(record=tmp_path)
    assert_matches_eager(Stack(residual, depth=3), in_pieces, batch(), batch())
    assert counts() == (3, 2)
    assert_all_built_by_actors()
    report = json.loads(command("report", tmp_path, "--json").stdout)
    assert (report["counts"]["pieces_compiled"], report["counts"]["pieces_reused"]) == (3, 2)
    assert any(span["name"].endswith("piece 2 (used 3x)") for span in report["lanes"]["driver"])
    assert raycompile.stats().graphs_remote == 3

    new_machine()
    raycompile.configure(pieces="on")
    raycompile.enable()
    assert_matches_eager(Stack(residual, depth=7), torch.compile, batch(), batch())
    assert counts() == (3, 6)
    assert (raycompile.stats().graph_cache_hits, raycompile.stats().compiled_remote) == (9, 0)


@pytest.mark.slow
def test_dynamic_shapes_cold_and_from_the_store(new_machine):
    for _ in range(2):
        new_machine()
        assert_matches_eager(Stack(residual), lambda it: in_pieces(it, dynamic=True), *map(batch, (3, 5, 40)))
        assert counts() == (3, 3)
    assert raycompile.stats().graph_cache_hits == 9


@pytest.mark.slow
def test_each_layer_drops_other_values_and_its_gradient_follows():
    def stack(x, weights):
        outputs = []
        for weight in weights:
            outputs.append(torch.nn.functional.dropout(x @ weight, 0.5))
        return outputs

    x, weights = torch.eye(16), [torch.ones(16, 16, requires_grad=True) for _ in range(3)]
    outputs = in_pieces(stack)(x, weights)
    sum(outputs).sum().backward()
    assert counts() == (1, 2)
    assert len({str(output.tolist()) for output in outputs}) == 3
    assert_close([weight.grad for weight in weights], outputs)


@pytest.mark.slow
@pytest.mark.any_torch
@pytest.mark.parametrize("family", DEEP_FAMILIES)
def test_real_models_match_eager(family):
    make, make_inputs = DEEP_FAMILIES[family]
    torch.manual_seed(0)
    assert_matches_eager(make().eval(), in_pieces, *(make_inputs() for _ in range(3)), atol=1e-4, rtol=1e-3)
    assert counts()[1] >= 1
    assert_all_built_by_actors()


def test_the_forward_runs_before_the_backward_has_come(monkeypatch):
    follow, is_let_through = SentJob.follow, threading.Event()

    def hold_back(sent, **how):
        if is_let_through.is_set() or "backward" not in sent.job.name:
            follow(sent, **how)

    monkeypatch.setattr(SentJob, "follow", hold_back)
    model, (x,) = Stack(residual), batch()
    assert_close(output := in_pieces(model)(x), model(x))
    assert raycompile.stats().graphs_ahead == 0
    is_let_through.set()
    weights = list(model.parameters())
    assert_close(torch.autograd.grad(output.sum(), weights), torch.autograd.grad(model(x).sum(), weights))
    assert raycompile.stats().graphs_ahead == 3
    assert_all_built_by_actors()


def test_a_copy_that_inductor_removes_keeps_the_old_value():
    class Model(Stack):
        def forward(self, x, state):
            return super().forward(x, state, state * 1.0)

    def layer(stack, index, x, state, before):
        state.add_(x)
        return (x @ stack.weights[index] * before).tanh()

    with torch.no_grad():
        assert_matches_eager(Model(layer), in_pieces, [*batch(), *batch()])
    assert counts()[1] >= 2


@pytest.mark.slow
def test_a_branch_does_not_overwrite_what_another_needs():
    def layer(stack, index, x):
        weight = stack.weights[index]
        branches = (lambda it: (it @ weight).sin()), (lambda it: (it @ weight).cos())
        return x + torch.cond(x.sum() > 0, *branches, (x,))

    assert_matches_eager(Stack(layer), in_pieces, batch(), atol=1e-4, rtol=1e-4)
    assert counts()[1] >= 2


@pytest.mark.slow
def test_gradients_are_of_an_input_as_it_was_before_the_graph_wrote_to_it():
    class Model(Stack):
        def forward(self, x, state):
            for index in range(4):
                x = residual(self, index, x) * state.cos()
            state.add_(x.detach())
            return x

    assert_matches_eager(Model(None), in_pieces, [torch.randn(4, 8), torch.randn(4, 8)], atol=1e-4, rtol=1e-4)
    assert counts()[1] >= 1


def test_images_cross_cuts_with_their_channels_last(monkeypatch):
    def block():
        return nn.Sequential(nn.Conv2d(96, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU())

    monkeypatch.setattr(linker, "_define", mock.Mock(wraps=linker._define))
    model = nn.Sequential(*(block() for _ in range(5)))
    with torch._inductor.config.patch(force_layout_optimization=True):
        assert_matches_eager(model, in_pieces, [torch.randn(2, 96, 6, 6)], atol=1e-3, rtol=1e-3)
        output = in_pieces(model)(torch.randn(2, 96, 6, 6))
    saved = output.grad_fn.saved_tensors
    assert sum(it.dtype == torch.bool for it in saved) == 1  # As in the whole graph, for the last ReLU.
    assert counts()[1] >= 2
    assert linker._define.call_args.args[0].count("memory_format=channels_last") >= 3


def test_an_image_that_one_piece_saves_channels_last_and_another_as_it_is():
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * x

    model = Model(*(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(4)))
    assert_matches_eager(model, in_pieces, [torch.randn(2, 8, 6, 6)], atol=1e-4, rtol=1e-4)
    assert counts()[1] >= 1


def test_a_piece_lays_images_out_as_the_whole_graph_would(traced_only, monkeypatch):
    """Inductor leaves them alone where convolutions are few among many operators."""
    choices, generate = [], AtenGraph.generate

    def note_choice(graph, *args):
        choices.append(GraphLowering.decide_layout_opt(graph.module, is_inference=False))
        return generate(graph, *args)

    monkeypatch.setattr(AtenGraph, "generate", note_choice)
    model = nn.Sequential(nn.Conv2d(96, 96, 1), nn.Flatten(), Stack(residual, depth=40, width=96))
    with torch.backends.mkldnn.flags(enabled=False):  # With it, the CPU always has them channels-last.
        without_codegen(model)(torch.randn(2, 96, 1, 1))
    assert (len(choices) > 1, any(choices)) == (True, False)


def test_dtensors_cross_cuts(traced_only):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    def stack(x, weights):
        for weight in weights:
            x = (x @ weight).tanh().redistribute(placements=[Shard(0)]) + x
        return x.to_local()

    with as_rank(1):
        mesh = DeviceMesh("cpu", list(range(distributed.get_world_size())))
        x = DTensor.from_local(torch.randn(4, 8), mesh, [Shard(0)])
        weights = [
            DTensor.from_local(torch.randn(8, 8), mesh, [Replicate()]).requires_grad_() for _ in range(4)
        ]

        def results(function):
            gradients = torch.autograd.grad((output := function(x, weights)).sum(), weights)
            return output, [(it.to_local(), str(it.placements)) for it in gradients]

        found, expected = results(without_codegen(stack)), results(stack)
    assert counts()[1] >= 1
    assert_close(found[0], expected[0])
    for (gradient, placements), (wanted, wanted_placements) in zip(found[1], expected[1], strict=True):
        assert_close(gradient, wanted)
        assert placements == wanted_placements
