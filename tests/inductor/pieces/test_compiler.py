"""Pieces through Inductor and the cluster, as users get them."""

import json

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

import raycompile
from tests.support.checks import assert_all_built_by_actors
from tests.support.families import DEEP_FAMILIES
from tests.support.pieces import Stack, assert_matches_eager, counts, residual, without_inductor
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
    assert "piece 2: 3 nodes, used 3x" in [span["name"] for span in report["lanes"]["driver"]]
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


def test_dtensors_cross_cuts():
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

        found, expected = results(without_inductor(stack)), results(stack)
    assert counts()[1] >= 2
    assert_close(found[0], expected[0])
    for (gradient, placements), (wanted, wanted_placements) in zip(found[1], expected[1], strict=True):
        assert_close(gradient, wanted)
        assert placements == wanted_placements
