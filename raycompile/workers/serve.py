"""The life of a builder's child: set up for one toolchain, then answer jobs until the owner goes."""

import contextlib
import faulthandler
import os
import resource
import shutil
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from raycompile.jobs import archive, environment
from raycompile.jobs.job import CppBatch, CppBuild, Job, Outcome, TritonBuild, Verdict
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import Toolchain
from raycompile.jobs.trial import Trial
from raycompile.processes import give_way
from raycompile.workers import cpp_build, triton_build
from raycompile.workers.rejection import RejectedError
from raycompile.workers.timing_host import TimingHost


@dataclass(frozen=True)
class Setup:
    kind: str
    places: Places
    with_torch: bool
    scratch: str


def build_environment(toolchain: Toolchain, places: Places) -> dict[str, str]:
    """This machine's environment, with the asker's values for whatever affects a build."""
    asked = {name: places.expand(value) for name, value in toolchain.env}
    return {**environment.staying(toolchain.kind, os.environ), **asked}


class Workshop:
    """Does jobs in this process, which it takes over."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._lasting_temp = Path(tempfile.gettempdir())
        os.mkdir(setup.scratch, 0o700)
        # Compilers leave temporary files when they are killed.
        os.environ["TMPDIR"] = tempfile.tempdir = setup.scratch
        # Another Triton or torch than this process's own is on the path only where it is the asker's.
        for package in (setup.places.triton, setup.places.torch):
            if package not in (Places.here().triton, Places.here().torch):
                sys.path.insert(0, os.path.dirname(package))
        self._timing_host = TimingHost(setup.scratch) if setup.kind == "tuning" else None
        if setup.kind == "triton":
            triton_build.set_up(setup.places, setup.with_torch)

    def do(self, job: Job) -> tuple[Outcome, bytes]:
        if isinstance(job.build, Trial):
            assert self._timing_host is not None
            return self._timing_host.do(job.build), b""
        start = time.monotonic()
        verdict, detail, error_type, packed = Verdict.BUILT, "", "", b""
        try:
            packed = archive.pack(self._files(job))
        except RejectedError as error:
            verdict, detail, error_type = Verdict.REJECTED, str(error), error.error_type
        except Exception as error:
            verdict, detail, error_type = Verdict.UNABLE, traceback.format_exc(), type(error).__name__
        return Outcome(verdict, socket.gethostname(), time.monotonic() - start, detail, error_type), packed

    def _files(self, job: Job) -> dict[str, bytes]:
        folder = Path(self._setup.scratch, "job")
        folder.mkdir(parents=True)
        try:
            if isinstance(job.build, TritonBuild):
                return triton_build.build(job.build, folder)
            compiler = cpp_build.Compiler(job.toolchain, self._setup.places, folder, self._lasting_temp)
            if isinstance(job.build, CppBatch):
                return compiler.build_batch(job.build)
            assert isinstance(job.build, CppBuild)
            return compiler.build(job.build)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main(fd: int) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The owner tells a crash by the end of the connection, so a compiler must not hold it open.
    os.set_inheritable(fd, False)
    owner = Connection(fd)
    os.register_at_fork(after_in_child=owner.close)
    with contextlib.suppress(EOFError):
        workshop = Workshop(setup := owner.recv())
        if setup.kind != "tuning":
            give_way()  # A driver or a timer on the same cores is the critical path.
        owner.send(None)
        while True:
            outcome, packed = workshop.do(owner.recv())
            sys.stdout.flush()
            owner.send((outcome, packed, _resident_bytes()))
