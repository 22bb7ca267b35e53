"""Real Ray, real builds and Triton's own autotuner. The GPU and its timings are simulated."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.compiler.config

import raycompile
from raycompile.handwritten import hooks
from raycompile.report.counters import counters
from tests.support.ranks import as_rank

triton = pytest.importorskip("triton")

PROGRAM = """
import torch, triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from tests.handwritten import helpers

KIND = tl.float32
OFFSET = tl.constexpr(1)

def configs(*blocks, **how):
    return [triton.Config({"BLOCK": it}, **how) for it in blocks]

@triton.heuristics({"IS_EVEN": lambda it: it["n"] % 2 == 0})
@triton.autotune(configs(16, 32, 64, 128, 256, 512), ["n"], restore_value=["x"], reset_to_zero=["total"],
    prune_configs_by={"early_config_prune": lambda offered, *_, **__: offered[1:]})
@triton.heuristics({"IS_LARGE": lambda it: it["BLOCK"] > 64})
@triton.jit
def tuned(x, total, n, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr, IS_LARGE: tl.constexpr):
    places = tl.arange(0, helpers.twice(BLOCK))
    values = helpers.scaled(tl.load(x + places, places < n).to(KIND)) + OFFSET
    tl.store(x + places, values, places < n)
    tl.atomic_add(total, tl.sum(values))

@triton.jit
def single(x, ACTIVATION: tl.constexpr):
    tl.store(x, ACTIVATION(tl.load(x).to(KIND)))

def with_closure(step):
    @triton.jit
    def add(x):
        tl.store(x, tl.load(x) + step)
    return add

def set_block(arguments):
    arguments["tiles"].block_shape = [arguments["BLOCK"], 16]

@triton.autotune(configs(64, 128, 512, pre_hook=set_block), [])
@triton.jit
def with_descriptor(tiles, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 64)
    tiles.store([0, 0], tiles.load([0, 0]) * 2)

@triton.autotune(configs(16, 32), [])
@triton.jit
def faulty(x, BLOCK: tl.constexpr):
    tl.store(x, tl.arange(0, BLOCK + 1))

def not_a_kernel(x):
    return x

@triton.autotune(configs(16, 32), [])
@triton.jit
def unhashable(original, BLOCK: tl.constexpr):
    if BLOCK == 0:
        not_a_kernel(original)

@triton.jit(repr=lambda _: "named_by_the_user")
def unsendable(x):
    tl.store(x, 1.0)
"""


@pytest.fixture
def gpu(monkeypatch):
    from tests.support.fake_triton import FakeTriton

    return FakeTriton(monkeypatch)


@pytest.fixture
def new_node(tmp_path_factory, monkeypatch, cluster, gpu):
    """Returns the program's kernels as a new node would have them: at another path, with only the store."""
    torch.compiler.config.cache_key_tag = os.urandom(8).hex()
    raycompile.configure(address=cluster.address, fallback=False)
    hooks.set_enabled(True)

    def start(edit=("", "")):
        (folder := tmp_path_factory.mktemp("node") / "program.py").write_text(PROGRAM.replace(*edit))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(folder.with_name("triton")))
        spec = importlib.util.spec_from_file_location("users_program", folder)
        spec.loader.exec_module(program := importlib.util.module_from_spec(spec))
        counters.reset(), gpu.runs.clear()
        return program

    return start


def counts(*names):
    return tuple(getattr(raycompile.stats(), name) for name in names)


def tune(program, n=100):
    program.tuned[(1,)](x := torch.ones(n), total := torch.zeros(1), n)
    return x, total


def test_actors_build_every_config_and_a_new_node_builds_and_times_nothing(new_node, gpu, built_here):
    gpu.on_launch = lambda arguments: (arguments[0].add_(1), arguments[1].add_(1))
    x, total = tune(new_node())
    assert (x[0], total, gpu.launches[-1][1]) == (2, 1, {"BLOCK": 128, "IS_EVEN": True, "IS_LARGE": True})
    assert counts("compiled_remote", "benchmarked_local", "decisions_made", "fallback_reasons") == (
        5,
        5,
        1,
        {},
    )
    assert gpu.runs == [8] * 5 + [100] * 3

    x, total = tune(program := new_node())
    assert (x[0], total, gpu.launches[-1][1]["BLOCK"], gpu.runs, built_here) == (2, 1, 128, [], [])
    assert counts("compiled_remote", "cache_hits", "decisions_joined") == (0, 1, 1)

    tune(program, 102)
    assert counts("compiled_remote", "decisions_made") == (0, 1)


def test_a_loaded_kernel_meets_none_of_our_code(new_node):
    tune(program := new_node())
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    tune(program)
    sys.setprofile(None)
    assert [any(name in it for it in files) for name in ("triton/runtime/jit.py", "/raycompile/")] == [
        True,
        False,
    ]


def test_the_binary_is_what_triton_builds_here(new_node):
    def ptx():
        program = new_node()
        kernels = [
            program.single[(1,)](torch.ones(1), program.helpers.scaled),
            program.with_closure(triton.language.constexpr(2.0))[(1,)](torch.ones(1)),
        ]
        code = (it.asm["ptx"].partition("\t.file")[0] for it in kernels)
        return [it.hash for it in kernels], list(code)

    ours = ptx()
    assert counts("compiled_remote") == (2,)
    raycompile.configure(handwritten_kernels=False)
    assert ptx() == ours
    assert counts("compiled_remote", "compiled_local", "cache_hits") == (0, 0, 0)


def test_what_tritons_hash_misses_is_in_the_key(new_node, monkeypatch):
    def launch(*edit):
        program = new_node(*edit)
        return program.single[(1,)](torch.ones(1), program.helpers.scaled).asm["ttir"]

    found = [launch(), launch(("KIND = tl.float32", "KIND = tl.float64"))]
    monkeypatch.setattr("tests.handwritten.helpers.exp", triton.language.sin)
    found.append(launch())
    assert ["math.exp" in it for it in found] == [True, True, False]
    assert ["f64" in it for it in found] == [False, True, False]


def test_a_replaced_function_of_tritons_is_built_here(new_node, monkeypatch, built_here):
    raycompile.configure(fallback=True, worker_wait_s=60)
    monkeypatch.setattr(triton.language, "cos", triton.language.sin)
    program = new_node(("ACTIVATION(tl", "tl.cos(tl"))
    assert "sin" in program.single[(1,)](torch.ones(1), None).asm["ttir"].replace("single", "")
    assert (built_here, counts("fallback_reasons")) == (["single"], ({"needs_this_process": 1},))


def test_descriptors_and_configs_that_do_not_build_or_fit(new_node, gpu):
    program = new_node()
    program.with_descriptor[(1,)](program.TensorDescriptor.from_tensor(torch.ones(512, 16), [1, 16]))
    times = [it[0] for it in program.with_descriptor.configs_timings.values()]
    assert (times, gpu.launches[-1][1]["BLOCK"]) == ([float("inf"), 1, float("inf")], 128)
    assert counts("compiled_remote", "compiled_local") == (2, 0)


def test_a_kernels_error_is_tritons_own(new_node):
    with pytest.raises(triton.CompilationError, match="power of 2"):
        new_node().faulty[(1,)](torch.ones(99))
    with pytest.raises(RuntimeError, match="Unsupported function referenced"):
        new_node().unhashable[(1,)](original=torch.ones(99))


def test_one_config_is_built_here_and_stored(new_node, built_here):
    raycompile.configure(fallback=True)
    for expected in ((1, 0, {"single_config": 1}), (0, 1, {})):
        program = new_node()
        tune(program)
        counters.reset(), built_here.clear()
        program.single[(1,)](torch.ones(1), program.helpers.scaled)
        assert counts("compiled_local", "cache_hits", "fallback_reasons") == expected
    program.unsendable[(1,)](torch.ones(1))
    assert (built_here, counts("fallback_reasons")) == (
        ["named_by_the_user"],
        ({"cannot_be_sent": 1},),
    )


def test_a_timer_of_the_users_gets_every_config_and_in_order_among_ranks(new_node, gpu):
    def blocks():
        program, seen = new_node(), []
        program.tuned.fn._do_bench = lambda launch, quantiles: (
            launch() or seen.append(gpu.launches[-1][1]["BLOCK"]) or 1.0
        )
        tune(program)
        return seen

    assert sorted(blocks()) == [32, 64, 128, 256, 512]
    with as_rank(0):
        assert blocks() == [32, 64, 128, 256, 512]
    assert counts("fallback_reasons") == ({"timer_may_run_collectives": 1},)


def test_a_dead_cluster_costs_only_time(new_node, gpu):
    raycompile.configure(address="127.0.0.1:1", fallback=True)
    tune(new_node())
    assert (gpu.launches[-1][1]["BLOCK"], *counts("fallback_reasons")) == (128, {"no_cluster": 5})


def test_naming_the_backend_leaves_triton_alone(new_node, built_here):
    raycompile.disable()
    new_node().unsendable[(1,)](torch.ones(1))
    assert (len(built_here), *counts("compiled_local")) == (1, 0)


RANK = """
import json, sys, pytest, raycompile
from tests.support.fake_triton import FakeTriton

gpu = FakeTriton(pytest.MonkeyPatch())
tuned[(1,)](torch.ones(100), torch.zeros(1), 100)
assert "torch._inductor" not in sys.modules
print(json.dumps(vars(raycompile.stats()) | {"block": gpu.launches[-1][1]["BLOCK"]}))
"""


def test_four_processes_under_the_command_build_each_config_once_without_inductor(cluster, tmp_path):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(PROGRAM + RANK))
    each = 'for r in 0 1 2 3; do TRITON_CACHE_DIR="$1.$r" "$0" "$1" >"$1.$r.json" & done; wait'
    env = {"RAYCOMPILE_ADDRESS": cluster.address, "RAYCOMPILE_FALLBACK": "0", "PYTHONPATH": os.getcwd()}
    done = subprocess.run(
        [Path(sys.executable).with_name("raycompile"), "run", "sh", "-c", each, sys.executable, script],
        env=os.environ | env | {"TORCH_COMPILE_CACHE_KEY_TAG": tmp_path.name},
        capture_output=True,
        text=True,
    )
    printed = [it.read_text() for it in tmp_path.glob("train.py.*.json")]
    ranks = [json.loads(it) for it in printed if it]
    assert [it["block"] for it in ranks] == [128] * 4, done.stderr
    assert [sum(it[name] for it in ranks) for name in ("compiled_remote", "decisions_made")] == [5, 1]
    assert "5 built by actors" in done.stderr
    assert "sent to the store: 0 entries of graphs" in done.stderr
