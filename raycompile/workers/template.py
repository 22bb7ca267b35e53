"""A node's one process that imports torch for graph jobs. Each job is done in a fork of it.

So a node pays for that import once, however many graph actors it has. Every job starts from the same state,
and leaves no memory behind. The template ends when its last user has gone.
"""

import os
import selectors
import signal
import socket
import subprocess
import tempfile
import time
import traceback
from dataclasses import replace
from typing import IO, Any

from raycompile.jobs.toolchain import Toolchain
from raycompile.system import digests
from raycompile.system.processes import PACKAGE, Guard, HelperConnection, start_module
from raycompile.system.rendezvous import Rendezvous, is_same_user
from raycompile.workers import main as worker
from raycompile.workers.handler import START_TIMEOUT_S, Handler, Setup, build_environment, start_handler

PRIVATE_NODE = "private"
"""The name of a private instance's only node. Its sidecars start the template before Ray is up."""

NODE_VARIABLE = "RAYCOMPILE_NODE"

_FIRST_USER_S = 10.0
_ANSWER_S = 30.0
_POLL_S = 0.01


class Template:
    """Keeps the node's template alive, and starts it if there is none. Raises OSError or MismatchError."""

    def __init__(self, toolchain: Toolchain, node: str) -> None:
        self.places = toolchain.locate()

        def start(listener: int) -> None:
            with open(os.devnull, "wb") as output:
                env = build_environment(toolchain, self.places)
                start_module(__name__, listener, env, output, runs_user_code=True)

        purpose = node, toolchain.key(), self.places, digests.of_folder(str(PACKAGE), (".py",))
        self._socket = Rendezvous(purpose).connect(start)
        self._connection = HelperConnection(self._socket)
        self._connection.send(Setup(toolchain.kind, self.places, scratch=""))
        self._is_ready = False

    def wait_until_ready(self) -> None:
        if not self._is_ready and (error := self._ask(None, START_TIMEOUT_S)):
            raise ChildProcessError(error)
        self._is_ready = True

    def start_worker(self, output: IO[bytes], fd: int) -> "_Fork":
        """The worker prints to ``output``, and serves the socket ``fd``."""
        return _Fork(self, self._ask("fork", _ANSWER_S, [output.fileno(), fd]))

    def exit_code(self, pid: int) -> int | None:
        return self._ask(pid, _ANSWER_S)  # type: ignore[no-any-return]

    def has_exited(self) -> bool:
        """It sends nothing unasked once it is ready, so a readable connection means end of file."""
        return self._is_ready and self._connection.poll()

    def close(self) -> None:
        self._connection.close()

    def _ask(self, question: object, timeout_s: float, fds: list[int] | None = None) -> Any:
        self._connection.deadline = time.monotonic() + timeout_s
        try:
            if question is not None:
                self._connection.send(question)
            if fds:
                socket.send_fds(self._socket, [b"\0"], fds, socket.MSG_NOSIGNAL)
            return self._connection.recv()
        except (EOFError, OSError) as error:
            self._connection.hang_up()  # A late answer must not pass for that to the next question.
            raise ChildProcessError(f"the node's template of graph workers is gone: {error!r}") from None


class _Fork:
    """As much of a ``Popen`` as a Helper uses. Only the template can wait for its children."""

    def __init__(self, template: Template, pid: int) -> None:
        self._template, self.pid = template, pid
        self.returncode: int | None = None

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while self.returncode is None:
            try:
                self.returncode = self._template.exit_code(self.pid)
            except OSError:  # The worker's guard ends it, if it still runs.
                self.returncode = -signal.SIGKILL
            if self.returncode is None:
                if time.monotonic() >= deadline:
                    raise subprocess.TimeoutExpired("a graph worker", timeout)
                time.sleep(_POLL_S)
        return self.returncode


class _Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._events = listener, selectors.DefaultSelector()
        self._events.register(listener, selectors.EVENT_READ)
        self._scratch = os.path.join(tempfile.gettempdir(), f"raycompile-template-{os.urandom(6).hex()}")
        self._guard = Guard(os.getpgrp(), self._scratch)
        self._handler: Handler | None = None
        self._error = ""

        self._orphans: set[int] = set()
        """The forks whose user has gone without asking how they ended."""

    def run(self) -> None:
        timeout_s: float | None = _FIRST_USER_S
        while (events := self._events.select(timeout_s)) and not self._error:
            for key, _ in events:
                if key.fileobj is self._listener:
                    self._accept()
                else:
                    self._serve(key.fileobj, *key.data)  # type: ignore[arg-type]
            self._orphans = {pid for pid in self._orphans if _exit_code(pid) is None}
            timeout_s = None if len(self._events.get_map()) > 1 else 0
        self._listener.close()
        self._guard.close()

    def _accept(self) -> None:
        user, _address = self._listener.accept()
        if is_same_user(user):
            self._events.register(user, selectors.EVENT_READ, (HelperConnection(user), set()))

    def _serve(self, user: socket.socket, connection: HelperConnection, forks: set[int]) -> None:
        connection.deadline = time.monotonic() + _ANSWER_S
        try:
            match connection.recv():
                case Setup() as setup:
                    connection.send(self._start(setup))
                case int(pid):
                    if (code := _exit_code(pid)) is not None:
                        forks.remove(pid)
                    connection.send(code)
                case _:
                    connection.poll(_ANSWER_S)
                    if len(fds := socket.recv_fds(user, 1, 2)[1]) != 2:
                        raise EOFError
                    forks.add(pid := self._fork(*fds))
                    connection.send(pid)
        except (EOFError, OSError):
            self._events.unregister(user)
            connection.close()
            self._orphans |= forks

    def _start(self, setup: Setup) -> str:
        """Returns what went wrong, if anything."""
        if self._handler is None and not self._error:
            signal.alarm(int(START_TIMEOUT_S))  # A template that is stuck would hold its name for ever.
            try:
                self._handler = start_handler(replace(setup, scratch=self._scratch))
            except Exception:
                self._error = traceback.format_exc()
            signal.alarm(0)
        return self._error

    def _fork(self, output: int, fd: int) -> int:
        try:
            if pid := os.fork():
                return pid
            try:
                os.setsid()
                for key in list(self._events.get_map().values()):
                    key.fileobj.close()  # type: ignore[union-attr]
                for standard in (1, 2):
                    os.dup2(output, standard)
                worker.main(fd, self._handler)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        finally:
            os.close(output)
            os.close(fd)


def _exit_code(pid: int) -> int | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def main(fd: int) -> None:
    listener = socket.socket(fileno=fd)
    listener.set_inheritable(False)
    # If the user's program ignores this signal, no child can be awaited.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if template := os.fork():  # Ray ends an actor's children with it, but not their children.
        listener.close()
        os.waitpid(template, 0)
        return
    os.setsid()
    _Server(listener).run()
