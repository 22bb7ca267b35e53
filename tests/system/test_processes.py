"""Helper processes leave the user's process alone, and its files do not get in their way."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from raycompile.system import processes
from tests.support.cluster import free_port


@pytest.mark.slow
def test_modules_beside_the_script_shadow_nothing_in_helpers(tiny_jobs):
    """Ray's processes try to import uvloop. A builder imports zipfile, which this script has already."""
    for name in ("uvloop", "click", "aiohttp", "yaml"):
        (tiny_jobs.folder / f"{name}.py").write_text("import os; os._exit(9)")
    (tiny_jobs.folder / "ray.py").write_text("def is_initialized(): return True")
    body = f"""
import ray
(tiny_jobs.folder / "zipfile.py").write_text("raise SystemExit(9)")
assert answer(tiny_jobs.submit(1, address="local")) == 1
assert answer(tiny_jobs.submit(2, address="127.0.0.1:{free_port()}", fallback=True)) == 2
assert (raycompile.stats().compiled_remote, raycompile.stats().compiled_local) == (1, 1)
"""
    (script := tiny_jobs.folder / "train.py").write_text(tiny_jobs.script(body)[-1])
    env = os.environ | {"PYTHONPATH": f"{tiny_jobs.folder}:{os.getcwd()}"}
    subprocess.run([sys.executable, script], env=env, check=True, timeout=120)


def test_a_helper_that_runs_user_code_imports_it_as_the_user_does(tmp_path, monkeypatch):
    """Even where an installed package has the same name."""
    (tmp_path / "rich.py").write_text("whose = 'the user'")
    (tmp_path / "probe.py").write_text(
        "from multiprocessing.connection import Connection\n"
        "def main(fd): import rich; Connection(fd).send(rich.whose)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    helper = processes.Helper(processes.module_starter("probe", os.environ))
    assert helper.connection.recv() == "the user"
    helper.close()


def test_a_dead_helper_raises_no_sigpipe():
    script = """
import os, signal, sys
from raycompile.system.processes import Helper, module_starter
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
helper = Helper(module_starter("raycompile.workers.main", os.environ))
helper.process.kill()
helper.process.wait()
for send in (helper.connection.send, helper.connection.send_bytes):
    try:
        send(bytes(2**20))
        sys.exit("it was sent")
    except BrokenPipeError:
        pass
assert signal.getsignal(signal.SIGPIPE) == signal.SIG_DFL
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_a_guard_that_hangs_is_not_waited_for(tmp_path, monkeypatch):
    (tmp_path / "rm").write_text(f"#!/bin/sh\nuntil [ -e {tmp_path}/go ]; do sleep 0.1; done")
    (tmp_path / "rm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as guarded:
        guard = processes.Guard(guarded.pid, str(tmp_path / "scratch"))
        monkeypatch.setattr(processes, "_CLEAN_UP_S", 0.2)
        guard.close()
    (tmp_path / "go").touch()


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root, to change user")
def test_at_any_limit_on_processes_work_falls_back(tiny_jobs):
    """The limit does not bind root, so the script runs as a user who has nothing else running."""
    tiny_jobs.address = f"127.0.0.1:{free_port()}"
    script = """
import itertools, resource
from raycompile.client.calls import NoAnswerError
from raycompile.client.ticket import BuildInProcessError
from raycompile.jobs.questions import DescribeCluster
from raycompile.report.progress import Progress

_, hard = resource.getrlimit(resource.RLIMIT_NPROC)
for limit in itertools.count(1):
    resource.setrlimit(resource.RLIMIT_NPROC, (limit, hard))
    Progress("model", is_shown=True).close("compiled")
    client = registry.client_for(Settings(address=tiny_jobs.address).cluster)
    assert isinstance(client.call(DescribeCluster()).exception(60), NoAnswerError)
    assert isinstance(tiny_jobs.submit(1).exception(60), raycompile.ClusterUnavailableError)
    client.prepare_local_builders(tiny_jobs.toolchain)
    error = (build := tiny_jobs.submit(2, fallback=True)).exception(60)
    raycompile.shutdown()
    if error is None:
        break
    assert isinstance(error, BuildInProcessError) and error.reason == "process_limit", (limit, error)
assert limit > 4 and answer(build) == 2
"""
    # The capability lets that user reach this checkout and this Python, wherever they are.
    as_other = ["setpriv", f"--reuid={3_000_000 + time.time_ns() % 10**6}", "--securebits=+no_setuid_fixup"]
    as_other += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    env = os.environ | {"TMPDIR": str(tiny_jobs.folder), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([*as_other, *tiny_jobs.script(script)], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
