"""Each reason for a miss, caused in turn."""

import json
from types import FunctionType

import pytest
import torch
from torch._inductor import lowering

import raycompile
from raycompile.graph.caching import keys as graph_keys
from raycompile.jobs.store_spec import Name
from raycompile.report import graph_rows
from raycompile.store import notes
from raycompile.store.store import Store, path_of
from tests.support import fake_gpu, kernels

pytestmark = pytest.mark.usefixtures("on_cluster")


@pytest.fixture
def reasons(empty_caches):
    """Returns a function that compiles with empty local caches, and gives the reasons."""

    def compile_(function=kernels.pointwise, size=8, dtype=torch.float32, trains=False, **options):
        empty_caches(on_the_cluster_too=False)
        x = torch.ones(size, dtype=dtype, requires_grad=trains)
        output = torch.compile(function, backend="raycompile", options=options)(x)
        if trains:
            output.sum().backward()
        return raycompile.stats().miss_reasons

    return compile_


def test_what_differs_is_named(reasons, monkeypatch, tmp_path, command):
    assert reasons() == {"never_seen": 1}
    assert reasons() == {}
    assert reasons(size=9) == {"shape": 1}
    assert reasons(dtype=torch.float64) == {"dtype": 1}
    assert reasons(trains=True) == {"requires_grad": 1}
    assert reasons(lambda x: torch.sin(x) * 3 + 1) == {"constant": 1}
    assert reasons(size_asserts=False) == {"config:size_asserts": 1}
    assert reasons(size=9, **{"raycompile.namespace": "theirs"}) == {"namespace": 1}
    with torch.backends.mkldnn.flags(enabled=False):
        assert reasons() == {"process_state": 1}

    with monkeypatch.context() as patch:
        stock = lowering.lowerings[sin := torch.ops.aten.sin.default]
        code = (lambda x: stock(x)).__code__
        patch.setitem(
            lowering.lowerings,
            sin,
            FunctionType(code, {"__name__": "user"}, closure=(lambda: stock).__closure__),
        )
        assert reasons() == {"registered_code": 1}

    raycompile.configure(record=tmp_path)
    machine = graph_keys.machine()
    monkeypatch.setattr(graph_keys, "machine", lambda: (machine[0], "another build", machine[2]))
    assert reasons() == {"torch_build": 1}
    assert json.loads(command("report", tmp_path, "--json").stdout)["miss_reasons"] == {"torch_build": 1}
    assert "torch_build" in command("report", tmp_path).stdout


@pytest.mark.slow
def test_another_gpu(fake_h100, empty_caches, monkeypatch):
    fake_gpu.compile_only(kernels.pointwise, (4096,))
    empty_caches(on_the_cluster_too=False)
    monkeypatch.setattr(fake_gpu.H100, "name", "NVIDIA H200")
    fake_gpu.compile_only(kernels.pointwise, (4096,))
    assert raycompile.stats().miss_reasons == {"gpu": 1}


def test_only_an_entry_that_has_gone_counts_as_evicted(reasons, monkeypatch, tmp_path):
    raycompile.configure(store=tmp_path)
    reasons()
    raycompile.shutdown()
    for key in notes.of_graphs(Store(str(tmp_path))):
        (tmp_path / path_of(Name("graphs", key))).unlink()
    assert reasons() == {"evicted": 1}
    monkeypatch.setattr("raycompile.graph.caching.store_hooks._name_in_store", lambda _, key: key[0])
    assert reasons() == {"undescribed": 1}


def test_a_store_that_cannot_be_read_is_not_taken_for_an_empty_one(reasons, tmp_path):
    (tmp_path / "FORMAT").write_text("2\n")
    assert reasons(**{"raycompile.store": tmp_path}) == {"store_unavailable": 1}


def test_each_graph_has_a_row_that_says_where_it_came_from_and_why(reasons):
    def row(**how):
        reasons(**how)
        return graph_rows.rows[-1]["name"], graph_rows.rows[-1]["source"], graph_rows.rows[-1]["why"][:1]

    assert row(size=512) == (
        "pointwise 0/0",
        "this process",
        ["The store has no graph with these operators."],
    )
    assert row(size=512) == ("pointwise 0/0", "the store", [])
    assert raycompile.stats().graph_ms_avoided > 0
    assert row(size=384)[2] == ["An input has the shape 384, and the store has 512."]


def test_a_graph_that_needs_no_code_is_no_error(reasons):
    for _ in range(2):
        reasons(lambda x: x.contiguous(), **{"raycompile.on_miss": "raise"})
    assert raycompile.stats().compiled_remote == 0


@pytest.mark.parametrize("pieces", ["off", "on"])
@pytest.mark.slow
def test_a_deployment_can_insist_on_a_warm_store(reasons, every_graph_is_sent, pieces):
    def layers(x):
        for _ in range(3):
            x = (x * 2).sin() + x
        return x

    insisting = {"trains": True, "raycompile.pieces": pieces, "raycompile.on_miss": "raise"}
    with pytest.raises(Exception, match="The reason: never_seen") as raised:
        reasons(layers, **insisting)
    assert isinstance(raised.value.inner_exception, raycompile.RaycompileError)
    assert (raycompile.stats().graphs_remote, raycompile.stats().compiled_remote) == (0, 0)
    assert reasons(layers, **insisting | {"raycompile.on_miss": "compile"}).keys() == {"never_seen"}
    assert reasons(layers, **insisting) == {}
    with pytest.raises(Exception, match="The reason: shape"):
        reasons(layers, size=9, **insisting)
    with pytest.raises(Exception, match="the store or a graph cache is not used"):
        reasons(layers, **insisting, **{"raycompile.store_mode": "off"})
