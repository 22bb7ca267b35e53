"""What a process prints during a compile."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios

import pytest

from raycompile.client import registry
from raycompile.jobs.protocol import ClusterSpec
from raycompile.jobs.questions import Fetch
from raycompile.jobs.store_spec import StoreSpec

COMPILE = """
from raycompile.report import activity
from raycompile.settings import resolve
with activity.compiling("quick", resolve()):
    pass
with activity.compiling("model\\x1b[2J", resolve()):
    tiny_jobs.submit(1, "sleep 2").result()
"""


def on_a_terminal(script, **env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    output = b""
    with subprocess.Popen(script, stderr=theirs, env={**os.environ, "TERM": "xterm", **env}) as process:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                output += more
    assert process.returncode == 0, output
    return output.decode()


def test_a_terminal_gets_live_progress_and_then_one_line(tiny_jobs, cluster):
    tiny_jobs.address = cluster.address
    output = on_a_terminal(tiny_jobs.script(COMPILE))
    assert re.search(r"0 built, 0 cached, 0 timed, [1-9]\d* workers", output)
    assert output.count("\n") == 1
    assert output.endswith(" s: 1 built, 0 cached, 0 timed\r\n")
    assert "\x1b[2J" not in output


@pytest.mark.parametrize("env", [{"RANK": "1"}, {"RAYCOMPILE_PROGRESS": "off"}, None])
@pytest.mark.slow
def test_other_ranks_and_logs_get_nothing(tiny_jobs, cluster, env):
    tiny_jobs.address = cluster.address
    script = tiny_jobs.script(COMPILE)
    assert not (
        on_a_terminal(script, **env) if env else subprocess.check_output(script, stderr=subprocess.STDOUT)
    )


@pytest.mark.parametrize(("rank", "ranks_here", "warnings"), [("0", "8", 1), ("8", "8", 0), ("0", "16", 0)])
def test_a_job_of_several_nodes_is_told_once_that_it_shares_nothing(
    tiny_jobs, monkeypatch, warnings_given, rank, ranks_here, warnings
):
    for name, value in {"RANK": rank, "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": ranks_here}.items():
        monkeypatch.setenv(name, value)
    store = StoreSpec(str(tiny_jobs.folder), False, 1)
    for _ in range(2):
        registry.client_for(ClusterSpec()).call(Fetch(store, store.name("graphs", ""))).result(60)
        registry.close_all()
    assert ["share no builds" in warning for warning in warnings_given()] == [True] * warnings


def test_rays_own_noise_goes_to_a_file(tiny_jobs, cluster, tmp_path):
    tiny_jobs.address = cluster.address
    noisy = {"RAY_BACKEND_LOG_LEVEL": "debug", "RAY_LOG_TO_STDERR": "1", "TMPDIR": str(tmp_path)}
    assert not subprocess.check_output(
        tiny_jobs.script("tiny_jobs.submit(1).result()"), stderr=subprocess.STDOUT, env=os.environ | noisy
    )
    (log,) = tmp_path.glob("raycompile-logs-*/*.log")
    assert "core_worker" in log.read_text()
