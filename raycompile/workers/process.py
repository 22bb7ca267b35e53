"""A child process that builds jobs, so that a crash or a hang costs its owner nothing else.

Compile actors own builders, and so does a client that falls back to its own machine.
"""

import contextlib
import os
import socket
import subprocess
import tempfile
import time

from raycompile.jobs.job import Job, Outcome, Verdict
from raycompile.jobs.toolchain import MismatchError, Toolchain
from raycompile.system.processes import Guard, Helper, describe_exit, module_starter, start_thread, tail
from raycompile.workers.handler import START_TIMEOUT_S, Setup, build_environment
from raycompile.workers.mailbox import Mailbox
from raycompile.workers.template import Template

# LLVM's heap only grows, so a child is replaced once it has grown this much since its first job.
_MAX_GROWTH_BYTES = 32 * 2**20


class BuilderError(Exception):
    """The job ended without an answer from the child."""

    def __init__(self, verdict: Verdict, detail: str) -> None:
        super().__init__(detail)
        self.verdict = verdict


class _Child:
    """One worker process, and the guard that cleans up after it."""

    def __init__(self, toolchain: Toolchain, with_torch: bool, template: Template | None) -> None:
        if template is None:
            env = build_environment(toolchain, places := toolchain.locate())
            self._helper = Helper(module_starter("raycompile.workers.main", env))
        else:
            self._helper, places = Helper(template.start_worker), template.places
        # Named here and made by the child, so that it never exists without a guard.
        scratch = os.path.join(tempfile.gettempdir(), f"raycompile-build-{os.urandom(6).hex()}")
        try:
            self._guard = Guard(self._helper.process.pid, scratch)
        except OSError:
            self._helper.close()
            raise
        self.setup = Setup(toolchain.kind, places, scratch, with_torch)
        self.is_ready = False
        self.first_size: int | None = None

    def call(self, message: object, timeout_s: float, mailbox: Mailbox | None = None) -> object:
        """The time starts again with each part that the child reports, and each answer that it gets."""
        self._helper.output.truncate(0)
        connection, mailbox = self._helper.connection, mailbox or Mailbox()
        connection.deadline = time.monotonic() + timeout_s
        try:
            connection.send(message)
            while isinstance(received := connection.recv(), bytes | str):
                if isinstance(received, bytes):
                    mailbox.put_part(received)
                else:
                    connection.send(mailbox.await_answer(received, timeout_s))
                connection.deadline = time.monotonic() + timeout_s
            return received
        except TimeoutError:
            raise BuilderError(Verdict.TIMED_OUT, tail(self._helper.output)) from None
        except (EOFError, OSError):
            how = describe_exit(self._helper.end(grace_s=2))  # Let it die of its own cause.
            raise BuilderError(Verdict.CRASHED, f"{how}\n{tail(self._helper.output)}".strip()) from None

    def has_exited(self) -> bool:
        """Whether an idle child has died. It sends nothing, so a readable connection means end of file."""
        return self._helper.connection.poll()

    def abort(self) -> None:
        self._guard.trip()
        self._helper.connection.hang_up()  # Wakes ``call`` even if the guard has been killed.

    def close(self) -> None:
        self._guard.close()
        self._helper.close()


def build_aside(job: Job) -> None:
    """Start a job whose only use is what it leaves on this machine: a precompiled header."""

    def build() -> None:
        with contextlib.closing(Builder(job.toolchain)) as builder:
            builder.build(job, START_TIMEOUT_S)

    with contextlib.suppress(OSError):  # The first build that needs the header then makes it.
        start_thread("raycompile-header", build)


class Builder:
    """Builds one job at a time for one toolchain, and replaces its child when that dies or grows.

    A child per toolchain makes settings exact: Triton reads some once, at import, and caches others.
    """

    def __init__(self, toolchain: Toolchain, with_torch: bool = False, node: str = "") -> None:
        """For graphs, the builders of one ``node`` share a template."""
        self.toolchain = toolchain
        self.with_torch = with_torch
        self._node = node
        self._template: Template | None = None
        self._child: _Child | None = None
        self._host = socket.gethostname()

    def prepare(self, has_job: bool = False) -> Outcome | None:
        """Have a child ready, or the template that it is forked from. Returns why not, if there is none."""
        try:
            if self._child is not None and self._child.has_exited():
                self._end_child()
            if (template := self._ready_template()) and not has_job:
                return None
            if self._child is None:
                self._child = _Child(self.toolchain, self.with_torch, template)
            if not self._child.is_ready:
                self._child.call(self._child.setup, START_TIMEOUT_S)
                self._child.is_ready = True
        except MismatchError as error:
            return Outcome(Verdict.UNFIT, self._host, detail=str(error))
        except (BuilderError, OSError, subprocess.TimeoutExpired) as error:
            self.close()
            return Outcome(Verdict.LOST, self._host, detail=f"The builder did not start. {error}")
        return None

    def build(self, job: Job, timeout_s: float, mailbox: Mailbox | None = None) -> tuple[Outcome, bytes]:
        """The outcome, and the archive of the job's files."""
        if problem := self.prepare(has_job=True):
            return problem, b""
        child = self._child
        assert child is not None
        start = time.monotonic()
        try:
            answer = child.call(job, timeout_s, mailbox)
        except BuilderError as error:
            self._end_child()
            return Outcome(error.verdict, self._host, time.monotonic() - start, str(error)), b""
        assert isinstance(answer, tuple)
        outcome, archive, size = answer
        if child.first_size is None:
            child.first_size = size
        if job.is_graph:
            child.abort()  # The result does not wait for its end.
        elif size - child.first_size > _MAX_GROWTH_BYTES:
            self._end_child()
        return outcome, archive

    def abort(self) -> None:
        """End the running build, from any thread."""
        if child := self._child:
            child.abort()

    def close(self) -> None:
        self._end_child()
        template, self._template = self._template, None
        if template is not None:
            template.close()

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()

    def _ready_template(self) -> Template | None:
        if self._template is not None and self._template.has_exited():
            self.close()
        if self._template is None and self.toolchain.kind == "graph":
            self._template = Template(self.toolchain, self._node)
            self._template.wait_until_ready()
        return self._template
