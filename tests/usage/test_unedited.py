"""Programs that do not know of raycompile."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.cluster import OWN_NETWORK, free_port

PROGRAMS = Path(__file__).parents[2] / "examples" / "unedited"
RAYCOMPILE = Path(sys.executable).with_name("raycompile")
RUN = (RAYCOMPILE, "run", sys.executable)


def assert_built_on_the_cluster(summary, processes=1):
    found = re.search(
        r"(\d+) process(?:es)? compiled\n.*\n  kernels: (\d+) built by actors, 0 built here", summary
    )
    assert found, summary[-3000:]
    assert int(found[1]) == processes
    assert int(found[2]) > 0


def test_workers_that_are_spawned(run_python):
    done = run_python((PROGRAMS / "with_spawn.py").read_text(), *RUN)
    assert_built_on_the_cluster(done.stderr, processes=2)
    assert re.search(r"the store missed: never_seen", done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["diffusers", "lightning"])
def test_libraries(run_python, name):
    pytest.importorskip(name)
    assert_built_on_the_cluster(run_python((PROGRAMS / f"with_{name}.py").read_text(), *RUN).stderr)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["accelerate", "torchrun"])
def test_launchers(run_python, launcher):
    ranks = 2 if launcher == "torchrun" else 1
    meeting = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [RAYCOMPILE.with_name(launcher), *(meeting if launcher == "torchrun" else ["launch"])]
    done = run_python(
        (PROGRAMS / "with_accelerate.py").read_text(), *RUN[:2], *command, GLOO_SOCKET_IFNAME="lo"
    )
    assert_built_on_the_cluster(done.stderr, ranks)


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="needs root, for a network of its own")
def test_ray_serve(run_example):
    pytest.importorskip("ray.serve", exc_type=ImportError)
    assert_built_on_the_cluster(run_example(*OWN_NETWORK, *RUN, "unedited/with_ray_serve.py").stderr)


@pytest.mark.slow
def test_the_variable_acts_only_once_something_compiles(run_python):
    script = """
        import os, sys, torch
        assert not {"raycompile.client", "torch._dynamo", "torch._inductor.config"} & sys.modules.keys()
        import torch._inductor.compile_fx as inductor
        graph = torch.fx.symbolic_trace(lambda x: (x.sin(),))
        inductor.compile_fx(graph, [torch.ones(9)])
        print(sys.modules["raycompile"].stats().compiled_remote)
    """
    assert run_python(script, RAYCOMPILE_ENABLE="on").stdout == "1\n"


@pytest.mark.slow
def test_unset_it_changes_nothing_and_a_bad_value_is_named(run_python):
    script = """
        import sys, torch
        try:
            torch.compile(print, backend=print)
        except ValueError as error:
            print(error)
        print("raycompile" in sys.modules)
    """
    assert run_python(script, RAYCOMPILE_ENABLE="0").stdout == "False\n"
    assert "Bad value 'ture' for RAYCOMPILE_ENABLE" in run_python(script, RAYCOMPILE_ENABLE="ture").stdout


def test_the_variable_does_not_reach_our_workers(tiny_jobs, monkeypatch):
    from raycompile.workers.handler import build_environment

    monkeypatch.setenv("RAYCOMPILE_ENABLE", "1")
    assert "RAYCOMPILE_ENABLE" not in build_environment(tiny_jobs.toolchain, tiny_jobs.toolchain.asker)
