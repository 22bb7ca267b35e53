"""Helper processes that run this very copy of raycompile, and never outlive their owner."""

import contextlib
import errno
import fcntl
import json
import math
import os
import signal
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

_T = TypeVar("_T")

PACKAGE = Path(__file__).absolute().parents[1]

# The path is set in code, not through PYTHONPATH, so that the helper's own children do not inherit it.
# The package is loaded by its location, since the folder that holds it may be left off the path.
_BOOTSTRAP = """
import sys
module, fd, package, later_path, *sys.path[:] = sys.argv[1:]
import importlib.util, json
spec = importlib.util.spec_from_file_location("raycompile", package + "/__init__.py")
sys.modules["raycompile"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["raycompile"])
main = importlib.import_module(module).main
sys.path[:] = json.loads(later_path)
main(int(fd))
"""
# Guard's script. It runs in the background to be nobody's child: an exiting Ray worker kills its children.
_GUARD = 'exec 3<&0; (read _ <&3; kill -KILL "-$1"; rm -rf -- "$2" || { sleep 1; rm -rf -- "$2"; }) &'
_TAIL_BYTES = 4000
_NICENESS = 5
_CLEAN_UP_S = 10.0  # Even SIGKILL and `rm` can hang, on a dead mount or in a GPU driver.
_DEADLINE_CHECK = struct.pack("ll", 0, 500_000)  # Half a second, as a struct timeval.

# A process sees its owner go when a pipe closes, so a forked copy of the owner must not hold it open.
_lifelines: "weakref.WeakSet[Connection | IO[bytes]]" = weakref.WeakSet()


def _drop_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def _program_folders() -> set[str]:
    """The entries of ``sys.path`` that hold the user's own program rather than installed packages."""
    near: set[Path] = set()
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        near.update(Path(script).absolute().parents, Path(script).resolve().parents)
    with contextlib.suppress(FileNotFoundError):  # The working folder may have been removed.
        near.add(Path.cwd())
    libraries = [Path(it).resolve() for it in (sysconfig.get_path("stdlib"), *site.getsitepackages())]
    return {
        entry
        for entry in map(os.path.abspath, sys.path)
        if ((folder := Path(os.path.realpath(entry))) in near or Path(entry) in near)
        and not any(map(folder.is_relative_to, libraries))
        and not any(folder.glob("*.dist-info"))
    }


def start_module(
    module: str,
    fd: int,
    env: Mapping[str, str],
    output: IO[bytes],
    runs_user_code: bool,
    prefix: Sequence[str] = (),
) -> "subprocess.Popen[bytes]":
    """Run ``module.main(fd)`` in a session of its own, out of reach of the terminal's Ctrl-C.

    A file beside the user's script, such as a ``ray.py``, must not replace what ``module`` imports. So a
    helper sees those folders only if it ``runs_user_code``, and they come last until ``main`` starts.
    """
    path = list(dict.fromkeys(map(os.path.abspath, sys.path)))
    program = _program_folders()
    installed = [entry for entry in path if entry not in program]
    first_path = sorted(path, key=program.__contains__) if runs_user_code else installed
    later_path = json.dumps(path if runs_user_code else installed)
    if env.get("TMPDIR"):  # The helper has another working folder.
        env = {**env, "TMPDIR": os.path.abspath(env["TMPDIR"])}
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", _BOOTSTRAP, module, str(fd), str(PACKAGE), later_path, *first_path],
        env=env,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=[fd],
        start_new_session=True,
    )


def start_orphan(module: str, fd: int, env: Mapping[str, str]) -> None:
    """Start a silent helper that is not this process's child, so that no ``os.wait()`` here meets it."""
    with open(os.devnull, "wb") as output:
        start_module(module, fd, env, output, False, ["/bin/sh", "-c", '"$@" &', "raycompile"]).wait()


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. Past ``ulimit -u`` this raises the OSError that starting a process would."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise BlockingIOError(errno.EAGAIN, str(error)) from None
    return thread


def lower_priority() -> None:
    """Lower this helper's priority, and its session's: Linux's autogroups share cores by session."""
    os.nice(_NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def is_running(pid: int) -> bool:
    """For a process that is not this one's child."""
    with contextlib.suppress(OSError):
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text(errors="replace")
    return False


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


class HelperConnection(Connection):
    """A connection that has a deadline, and that raises no SIGPIPE once the helper has died.

    Many programs restore that signal's default handler, which ends the process.
    """

    def __init__(self, channel: socket.socket) -> None:
        super().__init__(channel.fileno())
        self._socket = channel
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            channel.setsockopt(socket.SOL_SOCKET, option, _DEADLINE_CHECK)

        self.deadline = math.inf
        """Past this ``time.monotonic()``, a blocked call raises TimeoutError. Any thread may set it."""

    def hang_up(self) -> None:
        """End the conversation in both directions, waking any thread that is blocked on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _until_deadline(self, transfer: Callable[[], _T]) -> _T:
        while True:
            try:
                return transfer()
            except BlockingIOError:
                if time.monotonic() >= self.deadline:
                    raise TimeoutError("the helper did not answer in time") from None

    # Connection does all its system calls through the next three methods.

    def _send(self, data: bytes) -> None:
        def write(_fd: int, rest: bytes) -> int:
            return self._until_deadline(lambda: self._socket.send(rest, socket.MSG_NOSIGNAL))

        super()._send(data, write)  # type: ignore[misc]

    def _recv(self, size: int) -> object:
        def read(_fd: int, most: int) -> bytes:
            return self._until_deadline(lambda: self._socket.recv(most))

        return super()._recv(size, read)  # type: ignore[misc]

    def _close(self) -> None:
        self._socket.close()


class Process(Protocol):
    """One in a session of its own."""

    pid: int
    returncode: Any

    def wait(self, timeout: float) -> int: ...


Start = Callable[[IO[bytes], int], Process]
"""Starts a process that prints to the file, and talks on the socket with that descriptor."""


def module_starter(module: str, env: Mapping[str, str], runs_user_code: bool = True) -> Start:
    return lambda output, fd: start_module(module, fd, env, output, runs_user_code)


class Helper:
    """A process, a connection to it, and what it printed."""

    def __init__(self, start: Start, output: IO[bytes] | None = None) -> None:
        with contextlib.ExitStack() as on_failure:
            self.output = output or tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
            on_failure.callback(self.output.close)
            # TemporaryFile ignores the "a". Without it, writes after a truncation would leave a hole.
            fcntl.fcntl(self.output, fcntl.F_SETFL, os.O_APPEND)
            ours, theirs = socket.socketpair()
            with theirs:
                # Connection needs blocking sockets, whatever socket.setdefaulttimeout() says.
                ours.setblocking(True)
                theirs.setblocking(True)
                self.connection = on_failure.enter_context(HelperConnection(ours))
                self.process = start(self.output, theirs.fileno())
            on_failure.pop_all()
        _lifelines.add(self.connection)

    def end(self, grace_s: float = 0.0) -> int:
        """Kill the helper and its children, unless it exits within ``grace_s``. Returns its exit code."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(grace_s)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(_CLEAN_UP_S)
        return -signal.SIGKILL

    def close(self) -> None:
        self.end()
        self.connection.close()
        self.output.close()


class Guard:
    """Kills a process group and removes a folder once closed, or once this process dies, however it dies."""

    def __init__(self, group: int, folder: str) -> None:
        if group <= 1:  # To `kill`, these mean its own group and all of the user's processes.
            raise ProcessLookupError(f"{group} is no process group")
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
        assert shell.stdin is not None
        assert shell.stdout is not None
        self._lifeline, self._until_done = shell.stdin, shell.stdout
        _lifelines.add(self._lifeline)
        with contextlib.suppress(subprocess.TimeoutExpired):  # Bash retries a failed fork for long.
            shell.wait(_CLEAN_UP_S)
        if shell.returncode != 0:
            shell.kill()
            self.close()
            raise BlockingIOError(errno.EAGAIN, f"the guard process: {os.strerror(errno.EAGAIN)}")

    def trip(self) -> None:
        """Start the kill and the removal, without waiting for them. Safe from any thread."""
        self._lifeline.close()

    def close(self) -> None:
        self.trip()
        if not self._until_done.closed:
            with self._until_done:
                wait([self._until_done.fileno()], _CLEAN_UP_S)
