"""Real Ray clusters on this machine's loopback, whose parts can be killed and frozen."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from raycompile.cluster.sidecar.private_instance import RAY_ENV
from raycompile.system.processes import Guard, own_folder

CORES = len(os.sched_getaffinity(0))
_SITE = Path(__file__).with_name("site")
_OBJECT_STORE_BYTES = 200 * 2**20

SHARED_TEMP = "TEST_SHARED_TEMP"
"""If this variable names a folder, nodes share their precompiled headers and digests of files there."""

UNSHARE = ["unshare", "--mount", *([] if os.getuid() == 0 else ["--map-current-user", "--keep-caps"])]


_LOOPBACK_UP = "import fcntl, socket, struct;"
_LOOPBACK_UP += "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))"

OWN_NETWORK = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
OWN_NETWORK += ["sh", "-ec", '"$0" -c "$1"; shift; "$@"', sys.executable, _LOOPBACK_UP]
"""Runs a command with only loopback to reach, and ends all that it leaves behind. It needs root."""


def eventually(condition, timeout_s=60):
    """Wait until `condition()` is true, and return it."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout_s} s")
        time.sleep(0.05)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def named(processes, word):
    """Those with `word` in their command line. Ray calls an actor's process `ray::Class`."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if word in " ".join(process.cmdline()) and is_alive(process):
                found.append(process)
    return found


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def stalling_workers(stalled):
    """Variables that hang each Ray worker that starts while the folder `stalled` exists. It lists them."""
    return {"PYTHONPATH": str(_SITE), "TEST_STALLED": str(stalled)}


def padded_results(size):
    """Variables that add this many random bytes to the result of each graph job."""
    return {"PYTHONPATH": str(_SITE), "TEST_PADDING": str(size)}


def can_hide_folders():
    return bool(shutil.which("unshare")) and subprocess.run([*UNSHARE, "true"]).returncode == 0


class Node:
    def __init__(self, command, env, parent):
        self.temp = Path(tempfile.mkdtemp(prefix="n", dir=parent))
        self.name = self.temp.name
        for name in ("raycompile-headers", "raycompile-digests") if env.get(SHARED_TEMP) else ():
            shared = own_folder(Path(env[SHARED_TEMP]), name)
            (self.temp / shared.name).symlink_to(shared)
        self._log = parent / f"{self.temp.name}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                env={**env, "TMPDIR": str(self.temp), "TEST_NODE": self.name},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._root = psutil.Process(self._process.pid)
        self._guard = Guard(self._process.pid, str(self.temp))

    def wait_until_up(self):
        eventually(lambda: "Ray runtime started" in self._log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, self._log.read_text()
        return self

    def processes(self, word=""):
        with contextlib.suppress(psutil.NoSuchProcess):
            return named([self._root, *self._root.children(recursive=True)], word)
        return []

    def freeze(self):
        send(self.processes(), signal.SIGSTOP)

    def thaw(self):
        send(self.processes(), signal.SIGCONT)

    def kill(self):
        send(self.processes(), signal.SIGKILL)
        self._guard.close()
        self._process.wait()


class LocalCluster:
    """A head started by `ray start --head`, and any number of further nodes."""

    def __init__(self, cpus, *head_options, env=None, port=None):
        # Not under TMPDIR, which may be too long for Ray's sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="rct-", dir="/tmp"))
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")  # Or Ray asks which cloud it is on.
        self.address = f"127.0.0.1:{port or free_port()}"
        self.client_env = {
            **RAY_ENV,
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
            "RAY_TMPDIR": str(self.folder),
        }
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("RAY", "XDG_"))
        }
        self._env = {
            **inherited,
            **self.client_env,
            "HOME": str(self.folder),
            "RAY_worker_niceness": "0",
            **(env or {}),
        }
        if not shutil.which("nvidia-smi"):
            self._env |= {"PYTHONPATH": f"{_SITE}:{self._env.get('PYTHONPATH', _SITE)}"}
        self._head_options = [f"--num-cpus={cpus}", *head_options]
        self.nodes = []
        try:
            self.start_head()
        except BaseException:
            self.close()
            raise

    def start_head(self):
        command = [
            *(sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--head", "--block"),
            f"--port={self.address.rpartition(':')[2]}",
            f"--object-store-memory={_OBJECT_STORE_BYTES}",
            f"--ray-client-server-port={free_port()}",
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
            *("--include-dashboard=false", "--include-log-monitor=false"),
            *([] if any("--autoscaling" in option for option in self._head_options) else ["--no-monitor"]),
            *self._head_options,
        ]
        self.head = self._start(command, {})

    def add_node(self, cpus, *, env=None, hidden=(), **params):
        """`hidden` folders are empty on that node, and what it writes there stays there."""
        params |= {"gcs_address": self.address, "num_cpus": cpus, "object_store_memory": _OBJECT_STORE_BYTES}
        script = Path(__file__).with_name("node.py").read_text()
        command = [sys.executable, "-c", script, json.dumps({"num_gpus": 0, **params})]
        if hidden:
            mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(folder))}; " for folder in hidden)
            command = [*UNSHARE, "sh", "-ec", mounts + 'exec "$@"', "sh", *command]
        return self._start(command, env or {})

    def _start(self, command, env):
        self.nodes.append(node := Node(command, {**self._env, **env}, self.folder))
        return node.wait_until_up()

    def processes(self, word=""):
        return [process for node in self.nodes for process in node.processes(word)]

    def close(self):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
