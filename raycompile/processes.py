"""Helper processes that run this very copy of raycompile, and never outlive their owner."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

# The path is set in code, not through PYTHONPATH, so that the helper's own children do not inherit it.
_BOOTSTRAP = (
    "import importlib, json, sys; sys.path[:] = json.loads(sys.argv[3]); "
    "importlib.import_module(sys.argv[1]).main(int(sys.argv[2]))"
)
# It runs in the background of its shell, and so is nobody's child: an exiting Ray worker kills its children.
_GUARD = 'exec 3<&0; (read _ <&3; kill -KILL "-$1"; rm -rf -- "$2" || { sleep 1; rm -rf -- "$2"; }) &'
_TAIL_BYTES = 4000
_NICENESS = 5

# A process sees its owner go when a pipe closes, so a forked copy of the owner must not hold it open.
_lifelines: "weakref.WeakSet[Connection | IO[bytes]]" = weakref.WeakSet()


def _drop_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def import_path() -> list[str]:
    """This process's ``sys.path``, in a form that works from any folder."""
    package_parent = str(Path(__file__).absolute().parents[1])
    return list(dict.fromkeys([*map(os.path.abspath, sys.path), package_parent]))


def start_module(
    module: str, fd: int, env: Mapping[str, str], output: IO[bytes]
) -> "subprocess.Popen[bytes]":
    """Run ``module.main(fd)`` in a session of its own, out of reach of the terminal's Ctrl-C."""
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, module, str(fd), json.dumps(import_path())],
        env=env,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[fd],
        start_new_session=True,
    )


def give_way() -> None:
    """Lower this helper's priority, and its session's: Linux's autogroups share cores by session."""
    os.nice(_NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def tail(output: IO[bytes]) -> str:
    """The last lines that were written to ``output``."""
    size = os.fstat(output.fileno()).st_size
    return os.pread(output.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES)).decode(errors="replace").strip()


def own_folder(temp: Path, name: str) -> Path:
    """A folder in ``temp`` that this user's processes share."""
    (folder := temp / f"{name}-{os.getuid()}").mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"It exited with status {code}."
    cause = ", which often means that the machine ran out of memory" if -code == signal.SIGKILL else ""
    return f"It was ended by signal {-code} ({signal.strsignal(-code)}){cause}."


class Helper:
    """A process running ``module.main``, a connection to it, and what it printed."""

    def __init__(self, module: str, env: Mapping[str, str], output: IO[bytes] | None = None) -> None:
        self.output = output or tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        # TemporaryFile ignores the "a". Without it, writes after a truncation would leave a hole.
        fcntl.fcntl(self.output, fcntl.F_SETFL, os.O_APPEND)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # Connection needs blocking sockets, whatever socket.setdefaulttimeout() says.
            ours.setblocking(True)
            theirs.setblocking(True)
            self.process = start_module(module, theirs.fileno(), env, self.output)
            self.connection = Connection(ours.detach())
        _lifelines.add(self.connection)

    def hang_up(self) -> None:
        """End the conversation in both directions, waking any thread that is blocked on it."""
        with (
            contextlib.suppress(OSError),
            socket.fromfd(self.connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as copy,
        ):
            copy.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.process.wait()
        self.connection.close()
        self.output.close()


class Guard:
    """Kills a process group and removes a folder once closed, or once this process dies, however it dies."""

    def __init__(self, group: int, folder: str) -> None:
        command = ["/bin/sh", "-c", _GUARD, "raycompile-guard", str(group), folder]
        shell = subprocess.Popen(
            command,
            bufsize=0,
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        shell.wait()
        assert shell.stdin is not None
        assert shell.stdout is not None
        self._lifeline, self._until_done = shell.stdin, shell.stdout
        _lifelines.add(self._lifeline)

    def trip(self) -> None:
        """Set it off without waiting. Safe from any thread."""
        self._lifeline.close()

    def close(self) -> None:
        self.trip()
        if not self._until_done.closed:
            with self._until_done:
                self._until_done.read()
