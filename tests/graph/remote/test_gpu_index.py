"""Ranks whose GPUs have different indexes share a graph job. The GPUs are simulated."""

import io
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering

import raycompile
from raycompile.frontend import features
from raycompile.graph.piece import Piece
from raycompile.graph.remote import gpu_index
from raycompile.graph.remote.target import STAND_IN
from tests.support import fake_gpu, kernels
from tests.support.checks import assert_all_built_by_actors, comparable

pytestmark = pytest.mark.usefixtures("fake_h100", "on_cluster", "every_graph_is_sent")


@pytest.fixture
def code_on(monkeypatch):
    """Returns a function that compiles as the rank with a GPU, and returns the module that it loaded."""

    def code(index, function, shape=(64, 512), backend="raycompile", device=None, **how):
        fake_gpu.set_device(monkeypatch, index)
        monkeypatch.setattr(GraphLowering, "save_output_code", (modules := []).append)
        with config.patch({"compile_threads": 1} if backend == "inductor" else {}):
            fake_gpu.compile_only(function, shape, backend=backend, device=device or f"cuda:{index}", **how)
        assert modules[-1] in [Path(it.__file__).read_text() for it in PyCodeCache.modules]
        return comparable(modules[-1])

    return code


def names_its_gpu(index):
    """In each way but by a bare number. Sizes and constants that equal an index are to stay."""
    name = f"cuda:{index}"

    def function(x):
        made = [torch.arange(3, device=it).sum() for it in (x.device, name, "cuda")]
        corner = x.narrow(0, 0, STAND_IN).narrow(1, 0, 3)
        return (corner * STAND_IN + sum(made)).cpu().to(name)

    return function


def test_each_rank_of_a_node_gets_stocks_code_from_one_job(code_on, empty_caches):
    ours = {index: code_on(index, names_its_gpu(index)) for index in (3, 0, 7)}
    assert raycompile.stats().graphs_remote == 1
    assert_all_built_by_actors()
    assert {index: code_on(index, names_its_gpu(index)) for index in ours} == ours  # From the local cache.
    empty_caches()
    assert code_on(7, names_its_gpu(7), backend="inductor") == ours[7] != ours[0]


def test_a_rank_starts_its_own_kernels_before_it_loads_the_result(code_on, monkeypatch):
    features.install()
    ahead, at_load = set(), set()
    sources, define, finish = [ahead], AsyncCompile.triton, Piece.finish

    def note(pool, name, source, **how):
        sources[-1].add(source)
        return define(pool, name, source, **how)

    monkeypatch.setattr(AsyncCompile, "triton", note)
    monkeypatch.setattr(Piece, "finish", lambda *args: sources.append(at_load) or finish(*args))
    code_on(3, lambda x: (x.softmax(-1), x.sum(0)))
    assert ahead == at_load
    assert len(ahead) >= 2
    assert all("index=3" in source for source in ahead)


@pytest.mark.slow
def test_ranks_with_other_graphs_share_nothing(code_on):
    def adds(rank):
        return lambda x: x.sin() + rank

    assert "1.0" in code_on(1, adds(1))
    assert "2.0" in code_on(2, adds(2))
    assert "32704" in code_on(3, adds(2), shape=(64, 511))
    assert raycompile.stats().graphs_remote == 3


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"mode": "reduce-overhead"}, {"dynamic": True}], ids=str)
def test_no_other_part_of_a_result_holds_the_index(code_on, monkeypatch, how):
    """A field that a later torch adds for the index would show here."""

    def numbers_and_devices(result):
        found = []

        class Walker(pickle.Pickler):
            def persistent_id(self, value):
                if isinstance(value, torch.device) or (type(value) is int and value in (5, STAND_IN)):
                    found.append(value)

        Walker(io.BytesIO()).dump(result)
        return found

    found = []

    def noting(renumber):
        return lambda *args: (found.extend(numbers_and_devices(result := renumber(*args))), result)[1]

    for name in ("entry_for", "code_for"):
        monkeypatch.setattr(gpu_index, name, noting(getattr(gpu_index, name)))
    code_on(5, lambda x: x.softmax(-1).add_(torch.rand_like(x)), **how)
    assert 5 in found
    assert not {STAND_IN, torch.device("cuda", STAND_IN)} & set(found)


@pytest.mark.slow
def test_a_graph_that_names_its_gpu_by_number_is_a_job_for_that_gpu(code_on):
    def by_number(index):
        return lambda x: x.to(index).sin() + torch.ones(512, device=index)

    for index in (1, 2):
        assert set(re.findall(r"set_device\((\d+)", code_on(index, by_number(index)))) == {str(index)}
    assert raycompile.stats().graphs_remote == 2
    assert_all_built_by_actors()


@pytest.mark.slow
def test_a_rank_whose_inputs_are_on_the_cpu_gets_code_for_its_own_gpu(code_on):
    def moves(x):
        return torch.ops.aten._to_copy(x, device=torch.device("cuda")).sin()  # x.cuda() needs a real GPU.

    for index in (1, 2):
        assert f"set_device({index})" in code_on(index, moves, device="cpu")
    assert_all_built_by_actors()


@pytest.mark.slow
def test_a_number_that_the_driver_overlooks_is_refused_by_the_actor(code_on, monkeypatch):
    """For the stand-in, the round trip would make copies, and the result would not be a view of x."""
    monkeypatch.setattr(gpu_index, "all_nodes", lambda _: ())
    code_on(1, lambda x: (x.to(1).to(x.device).t(), x.sin()))
    assert raycompile.stats().fallback_reasons == {"graph_needs_gpu": 1}


@pytest.mark.slow
def test_code_that_may_still_name_the_stand_in_is_not_used(code_on, monkeypatch):
    monkeypatch.setattr(gpu_index, "_IN_CODE", gpu_index._IN_CODE.replace("set_device", "other"))
    assert "set_device(1)" in code_on(1, kernels.pointwise)
    assert raycompile.stats().fallback_reasons == {"graph_did_not_load": 1}
