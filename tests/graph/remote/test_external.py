"""Graphs that name the user's operators, the user's Triton kernels or process groups go to actors too."""

import pytest
import torch
from torch._inductor.graph import GraphLowering
from torch.distributed import _functional_collectives as collectives
from torch.testing import assert_close

import raycompile
from raycompile.graph import placement
from raycompile.graph.remote import snapshot
from tests.support import fake_gpu, users_operators
from tests.support.checks import assert_same_code
from tests.support.pieces import Stack, residual

pytestmark = pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")


@pytest.fixture
def same_code(empty_caches, monkeypatch):
    """Runs `work(backend)` with stock and with us. Returns our result, and stock's."""

    def compare(work):
        found = {}
        for backend in ("inductor", "raycompile"):
            empty_caches()
            with monkeypatch.context() as patch:
                patch.setattr(GraphLowering, "save_output_code", (modules := []).append)
                if backend == "raycompile":
                    patch.setattr(GraphLowering, "run", None)
                found[backend] = work(backend), modules
        assert_same_code(found["raycompile"][1], found["inductor"][1])
        assert raycompile.stats().compiled_local == 0
        return found["raycompile"][0], found["inductor"][0]

    return compare


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_users_operators(same_code, dynamic):
    def model(x, total):
        y = users_operators.transposed_double(x.sin().t(), 3)
        users_operators.accumulate(total, y.detach())
        count = users_operators.accumulate_and_count(total[1:], y[1:].detach())
        return y.cos() * count

    def train(backend):
        torch.manual_seed(0)
        x, total = torch.randn(4, 6, requires_grad=True), torch.zeros(6, 4)
        (y := torch.compile(model, backend=backend, dynamic=dynamic)(x, total)).sum().backward()
        return y, x.grad, total

    assert_close(*same_code(train))
    assert (raycompile.stats().graphs_remote, raycompile.stats().graphs_ahead) == (1, 1)


def test_calls_that_differ_only_in_how_lists_are_divided(same_code):
    def model(x):
        return users_operators.join_first([x], [x, x]).sin(), users_operators.join_first([x, x], [x]).sin()

    assert_close(*same_code(lambda backend: torch.compile(model, backend=backend)(torch.ones(4))))


def test_the_result_of_an_eager_collective_is_awaited():
    x = torch.randn(4, 4)
    found = torch.compile(lambda x: x.sin(), backend="raycompile")(collectives.AsyncCollectiveTensor(x))
    assert_close(found + 0, x.sin())
    assert raycompile.stats().graphs_remote == (not placement._UNWRAPS_COLLECTIVES)


@pytest.mark.filterwarnings("ignore:.*complex operators")
def test_rotating_by_complex_numbers_has_conjugates_in_its_backward(same_code):
    def train(backend):
        torch.manual_seed(0)
        x, turns = torch.randn(4, 6, 2, requires_grad=True), torch.randn(6, dtype=torch.cfloat)
        rotate = torch.compile(
            lambda x: torch.view_as_real(torch.view_as_complex(x * 2) * turns), backend=backend
        )
        return torch.autograd.grad(rotate(x), x, torch.randn(4, 6, 2))

    assert_close(*same_code(train))
    assert (raycompile.stats().graphs_ahead, raycompile.stats().fallback_reasons) == (1, {})


@pytest.mark.parametrize("keeps_constants", [False, True])
def test_a_small_constant_on_the_gpu_is_written_into_the_code(
    fake_h100, code_of, monkeypatch, keeps_constants
):
    """No tensor can be made on the simulated GPU, so tracing's constant is one that says that it is there."""

    class Constant:
        def __reduce__(self):
            return snapshot.Reader.constant, (snapshot._TheReader, values, torch.device("cuda:0"))

    def with_constant(module):
        nodes, attributes, *rest = parts_of(module)
        if isinstance(nodes[-2][1], torch._ops.OpOverload):
            nodes[1], attributes["scales"] = ("get_attr", "scales", (), {}, *nodes[1][4:]), Constant()
        return nodes, attributes, *rest

    values, parts_of = torch.tensor([1.25, 2.5, 7.75]), snapshot._parts_of
    monkeypatch.setattr(snapshot, "_parts_of", with_constant)
    monkeypatch.setattr(snapshot, "is_users_code", lambda _: False)
    monkeypatch.setattr(placement, "is_traced_here", lambda _: True)
    options = {"always_keep_tensor_constants": keeps_constants}
    (code,) = code_of(
        lambda: fake_gpu.compile_only(lambda x: x * x.sin(), (3,), options=options),
        on_actors=not keeps_constants,
    )
    assert [str(it) in code for it in values.tolist()] == [not keeps_constants] * 3
    assert raycompile.stats().graphs_remote == (not keeps_constants)


def test_a_write_to_views_of_one_tensor_keeps_its_guard_on_their_overlap():
    def update(a, b):
        return users_operators.transposed_double(a.add_(1) * b, 0)

    compiled = torch.compile(update, backend="raycompile", dynamic=True)
    for start in (11, 4):
        ours, eagers = (torch.arange(40.0).view(20, 2) for _ in range(2))
        found = compiled(ours[2:10], ours[start : start + 8])
        assert_close(found, update(eagers[2:10], eagers[start : start + 8]))


def test_an_operator_whose_result_depends_on_data_stays_here():
    def model(x):
        return users_operators.positives(x).sin().sum()

    x = torch.randn(9)
    assert_close(torch.compile(model, backend="raycompile", fullgraph=True)(x), model(x))
    assert raycompile.stats().graphs_remote == 0
    assert "graph_cannot_be_sent" in raycompile.stats().fallback_reasons


def test_the_users_triton_kernel(fake_h100, same_code):
    from tests.support.user_kernels import double_and_add

    def model(x, y):
        return double_and_add(x.sin(), y).cos()

    def run(backend):  # Stock's pool needs a real GPU.
        with torch._inductor.config.patch({"compile_threads": 1} if backend == "inductor" else {}):
            fake_gpu.compile_only(model, (999,), (999,), backend=backend)

    same_code(run)
    assert raycompile.stats().graphs_remote == 1


@pytest.fixture
def four_ranks():
    """This process is the second of them, and nothing is communicated."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("four_ranks")
def test_groups_of_one_size_share_a_job_and_each_gets_its_own_name(same_code, sent_graph_jobs):
    groups = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [1, 3], [0, 1, 2])]

    def run(backend):
        for group in groups:
            torch.compiler.reset()
            summed = lambda x, group=group: collectives.all_reduce(x.sin(), "sum", group) + 1  # noqa: E731
            torch.compile(summed, backend=backend)(torch.ones(8))

    same_code(run)
    first, second, third = (job.key for job in sent_graph_jobs)
    assert first == second != third


@pytest.mark.parametrize("traced", ["on an actor", "here"])
@pytest.mark.usefixtures("one_rank")
@pytest.mark.slow
def test_the_parts_that_dynamo_makes_for_ddp(same_code, monkeypatch, traced):
    monkeypatch.setattr(placement, "is_traced_here", lambda _: traced == "here")
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 100)
    raycompile.configure(pieces="off")

    def train(backend):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(Stack(residual, depth=3), bucket_cap_mb=1e-4)
        compiled = torch.compile(model, backend=backend)
        for _ in range(2):
            (y := compiled(torch.randn(4, 8))).square().sum().backward()
        return y, [it.grad for it in model.parameters()]

    assert_close(*same_code(train))
    stats = raycompile.stats()
    assert (stats.graphs_ahead > 1, stats.fallback_reasons) == (True, {}), stats


@pytest.mark.slow
def test_the_users_operator_runs_eagerly_while_actors_generate_the_code():
    def model(x):
        return users_operators.transposed_double(x.sin(), 3).cos()

    compiled = torch.compile(model, backend="raycompile", options={"raycompile.background": True})
    for _ in range(2):
        x = torch.randn(4, 6, requires_grad=True)
        assert_close(*(torch.autograd.grad(it(x).sum(), x) for it in (compiled, model)))
        assert raycompile.wait()
    stats = raycompile.stats()
    assert (stats.eager_calls, stats.graphs_remote, stats.graphs_ahead) == (1, 1, 1), stats
