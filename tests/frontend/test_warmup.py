"""What starts ahead of a compile, and that the program notices none of it."""

import json
import os
import subprocess
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import psutil
import pytest

from raycompile.client import registry
from raycompile.compilation.marks import Mark
from raycompile.frontend.warmup.moments import Warmup
from raycompile.jobs.store_spec import StoreSpec
from raycompile.settings import Settings
from raycompile.system import program
from tests.support.cluster import eventually, is_alive, named


@pytest.mark.parametrize("found", [None, b"seen"])
def test_workers_start_once_the_store_turns_out_to_lack_the_mark(monkeypatch, found):
    asked, answer, settings = [], Future(), Settings()
    client = SimpleNamespace(call=lambda _: answer, warm=asked.append)
    monkeypatch.setattr(registry, "client_for", lambda _: client)
    compilation = SimpleNamespace(builds=SimpleNamespace(client=client), settings=settings, is_serial=False)
    Warmup(compilation, Mark(settings, StoreSpec("", True, None), "frame"))._start("toolchain", 1)
    assert asked == []
    answer.set_result(found)
    assert len(asked) == (not found)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("python /bin/torchrun --nproc-per-node 8 jobs/train.py --lr 1", "train.py"),
        ("python -u /home/ann/jobs/train.py --resume", "train.py"),
        ("python -m torch.distributed.run -m torchtitan.train", "torchtitan.train"),
        ("python /bin/vllm serve model", "/bin/vllm serve model"),
    ],
)
def test_a_launcher_and_its_ranks_are_one_program(monkeypatch, line, name):
    monkeypatch.setattr(sys, "orig_argv", line.split())
    assert program.name() == name


PROGRAM = """
import json, os, sys, threading
from raycompile.system import machine
machine.SPARE_FROM_CORES = 1
before = dict(os.environ)
import psutil, torch
function = torch.compile(lambda x: x.sin(), backend="raycompile") if sys.argv[1] == "named" else None
ours = [name for name in os.environ.keys() - before if "RAY" in name]
print(json.dumps([ours, threading.active_count(), len(psutil.Process().children())]), flush=True)
if sys.stdin.readline():
    (function or torch.compile(lambda x: x.sin()))(torch.ones(9))
    import raycompile
    print(json.dumps(vars(raycompile.stats())), flush=True)
"""


@pytest.fixture
def start_program(tmp_path, new_cluster):
    """Returns the program as it pauses before its first call, its head start, and the cluster."""
    (script := tmp_path / f"{tmp_path.name}.py").write_text(PROGRAM)
    cluster, started = new_cluster(2), []

    def start(way):
        env = {"RAYCOMPILE_ADDRESS": cluster.address, "RAYCOMPILE_STORE": str(tmp_path / "store")}
        env |= {
            "RAYCOMPILE_ENABLE": str(way == "variable"),
            "TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/{len(started)}",
        }
        started.append(
            subprocess.Popen(
                [sys.executable, script, way], stdin=-1, stdout=-1, text=True, env=os.environ | env
            )
        )
        assert json.loads(started[-1].stdout.readline()) == [[], 1, 0]
        helpers = named(psutil.process_iter(), "raycompile.frontend.warmup.head_start")
        (helper,) = (it for it in helpers if it.environ().get("RAYCOMPILE_ADDRESS") == cluster.address)
        return started[-1], helper, cluster

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("way", ["variable", pytest.param("named", marks=pytest.mark.slow)])
def test_actors_are_ready_before_the_first_call_unless_the_program_has_run_before(start_program, way):
    user, helper, cluster = start_program(way)
    eventually(lambda: cluster.processes("raycompile.workers.main"), 120)
    assert json.loads(user.communicate("go\n")[0])["miss_reasons"] == {"never_seen": 1}
    eventually(lambda: not is_alive(helper), 10)

    cluster.close()
    user, helper, _ = start_program(way)
    eventually(lambda: not is_alive(helper))
    stats = json.loads(user.communicate("go\n")[0])
    assert (stats["cache_hits"], stats["fallback_reasons"]) == (1, {})


@pytest.mark.slow
def test_it_ends_with_a_program_that_never_compiles(start_program):
    user, helper, _ = start_program("variable")
    user.communicate("")
    eventually(lambda: not is_alive(helper), 10)


@pytest.mark.slow
def test_it_ends_at_once_if_the_program_begins_to_compile_first(start_program):
    user, helper, _ = start_program("named")
    print("go", file=user.stdin, flush=True)
    eventually(lambda: not is_alive(helper), 10)
    assert user.poll() is None
