"""`raycompile run` leaves signals, the terminal and the exit status to its command."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import eventually, is_alive, named, send

RAYCOMPILE = Path(sys.executable).with_name("raycompile")
RUN = (RAYCOMPILE, "run", sys.executable)

# The wake-up pipe gets a byte for each delivery, even where Python would run the handler once for two.
COUNT_SIGNALS = """
import os, signal, sys
deliveries, wake_up = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(wake_up)
signal.signal(int(sys.argv[1]), lambda *_: None)
print("ready", flush=True)
word = input()
print("got", word, len(os.read(deliveries, 99)))
sys.exit(9)
"""


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["sh", "-c", 'exit "$1"', "--help", "7"], 7, "nothing was compiled"),
        (["--", "sh", "-c", "kill -TERM $$"], -signal.SIGTERM, "nothing was compiled"),
        (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL, "nothing was compiled"),
        (["sh", "-c", "kill -PIPE $$"], -signal.SIGPIPE, "nothing was compiled"),
        (["no such program"], 127, "cannot run no such program"),
    ],
)
def test_it_ends_as_its_command_does(command, status, words, tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([RAYCOMPILE, "run", *command], env=env, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, words in line, done.stdout, list(tmp_path.iterdir())) == (status, True, "", [])


def to_its_pid(job, number, _mark):
    job.send_signal(number)


def to_its_group(job, number, _mark):
    os.killpg(job.pid, number)


def to_each_process(_job, number, mark):
    for process in named(psutil.process_iter(), mark):
        send([process], number)
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("sender", "number"),
    [
        (to_its_pid, signal.SIGTERM),
        (to_its_pid, signal.SIGALRM),
        (to_its_group, signal.SIGUSR1),
        (to_each_process, signal.SIGTERM),
    ],
)
def test_a_signal_arrives_once(sender, number, tmp_path):
    command = [*RUN, "-c", COUNT_SIGNALS, str(int(number)), mark := str(tmp_path)]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True, start_new_session=True) as job:
        job.stdout.readline()
        sender(job, number, mark)
        time.sleep(0.3)  # For a second delivery to show.
        output, summary = job.communicate("on\n", timeout=30)
    assert (output, job.returncode, summary.count("raycompile:")) == ("got on 1\n", 9, 1)


def test_a_kill_ends_the_command_and_leaves_nothing(tmp_path):
    command = [*RUN, "-c", "print(flush=True); input()", tmp_path]
    with subprocess.Popen(command, stdin=-1, stdout=-1, env=os.environ | {"TMPDIR": str(tmp_path)}) as job:
        job.stdout.readline()
        processes = named(psutil.process_iter(), str(tmp_path))
        job.kill()
        eventually(lambda: not any(map(is_alive, processes)), 10)
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_ctrl_z_and_input_at_a_terminal():
    ours, theirs = pty.openpty()
    script = 'set -m; "$@"; echo "stopped $?"; fg >/dev/null; echo "ended $?"'
    command = ["setsid", "--ctty", "bash", "-c", script, "bash", *RUN, "-c", COUNT_SIGNALS, "2"]
    shown = bytearray()
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), open(ours, "r+b", 0) as tty:
        os.close(theirs)
        for awaited, typed in [(b"ready", b"\x03"), (b"^C", b"\x1a"), (b"stopped 148", b"on\n")]:
            while awaited not in shown:
                shown += tty.read(999)
            tty.write(typed)
        while b"ended 9" not in shown:
            shown += tty.read(999)
    assert b"got on 1" in shown


def test_a_command_that_compiles_has_printed_the_summary_when_it_ends(tmp_path):
    """The watcher is stopped, so it cannot be the one that prints."""
    script = "from raycompile.client import registry; from raycompile.report.counters import counters\n"
    script += "counters.add('compiled_remote'); print(flush=True); input()"
    with subprocess.Popen([*RUN, "-c", script, tmp_path], stdin=-1, stdout=-1, stderr=-1) as job:
        job.stdout.readline()
        (watcher,) = [it for it in named(psutil.process_iter(), str(tmp_path)) if it.pid != job.pid]
        watcher.suspend()
        job.stdin.write(b"\n")
        job.stdin.close()
        job.wait(30)
        os.set_blocking(job.stderr.fileno(), False)
        at_exit = job.stderr.read() or b""
        watcher.resume()
        os.set_blocking(job.stderr.fileno(), True)
        assert (b"kernels: 1 built by actors" in at_exit, job.stderr.read()) == (True, b"")


def test_the_watcher_needs_no_pidfd():
    script = "import os; vars(os).pop('pidfd_open', None); from raycompile.cli import main; main()"
    command = [sys.executable, "-c", script, "run", "sh", "-c", "sleep 0.3; echo last >&2"]
    first, second = subprocess.run(command, capture_output=True, text=True, timeout=30).stderr.splitlines()
    assert (first, "nothing was compiled" in second) == ("last", True)
