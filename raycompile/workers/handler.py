"""What a worker process needs for one kind of job: its environment, and the handler that does the jobs."""

import abc
import importlib
import os
import shutil
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from raycompile.jobs import archive, environment
from raycompile.jobs.job import Job, Outcome, RejectedError, Verdict
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import Toolchain, ToolchainKind

START_TIMEOUT_S = 300.0

# By name, so that a worker imports Triton or torch only if its kind of job needs them.
_HANDLERS: dict[ToolchainKind, str] = {
    "cpp": "raycompile.workers.cpp_build:CppHandler",
    "triton": "raycompile.workers.triton_build:TritonHandler",
    "tuning": "raycompile.tuning.actor.handler:TimingHandler",
    "graph": "raycompile.graph.actor.handler:GraphHandler",
}


@dataclass(frozen=True)
class Setup:
    """The first message to a worker process."""

    kind: ToolchainKind
    places: Places

    scratch: str
    """A folder for the worker to create. Its owner removes it."""

    with_torch: bool = False
    """For a last try: a Triton kernel gets the real torch, and not stubs."""

    is_replay: bool = False
    """The job is a saved one, which the user is watching."""


def build_environment(toolchain: Toolchain, places: Places) -> dict[str, str]:
    """This machine's environment, with the asker's values for whatever affects a build."""
    asked = {name: places.expand(value) for name, value in toolchain.env}
    return {**environment.staying(toolchain.kind, os.environ), **asked}


class Handler(abc.ABC):
    """Does jobs of one kind. It changes this process's environment and import path for good."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

        self.report: Callable[[bytes], None] = lambda part: None
        """Tells the job's askers of a part that is ready before the rest."""
        self.await_answer: Callable[[str], bytes | None] = lambda name: None
        """Waits for an asker's answer to the question of that name. A replay has no asker, and gets None."""

        self.lasting_temp = Path(tempfile.gettempdir())
        """The machine's own temp folder, for files that outlive this worker."""

        self.work_in(setup.scratch)
        # Another Triton or torch than this process's own is on the path only where it is the asker's.
        for package in (setup.places.triton, setup.places.torch):
            if package not in (Places.here().triton, Places.here().torch):
                sys.path.insert(0, os.path.dirname(package))

    def work_in(self, scratch: str) -> None:
        os.mkdir(scratch, 0o700)
        # Compilers leave temporary files when they are killed.
        os.environ["TMPDIR"] = tempfile.tempdir = scratch

    @abc.abstractmethod
    def do(self, job: Job) -> tuple[Outcome, bytes]:
        """The job's outcome, and an archive of its files. A job that fails does not raise."""


class BuildHandler(Handler):
    """For jobs whose result is files."""

    @abc.abstractmethod
    def build(self, job: Job, folder: Path) -> dict[str, bytes]:
        """Work in the empty ``folder``, and return the files by name. A bad kernel is a RejectedError."""

    def do(self, job: Job) -> tuple[Outcome, bytes]:
        start, folder = time.monotonic(), Path(self.setup.scratch, "job")
        verdict, detail, error_type, packed = Verdict.BUILT, "", "", b""
        try:
            folder.mkdir(parents=True)
            packed = archive.pack(self.build(job, folder))
        except RejectedError as error:
            verdict, detail, error_type = Verdict.REJECTED, str(error), error.error_type
        except Exception as error:
            verdict, detail, error_type = Verdict.UNABLE, traceback.format_exc(), type(error).__name__
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return Outcome(verdict, socket.gethostname(), time.monotonic() - start, detail, error_type), packed


def start_handler(setup: Setup) -> Handler:
    module, _, name = _HANDLERS[setup.kind].partition(":")
    handler: Handler = getattr(importlib.import_module(module), name)(setup)
    return handler
