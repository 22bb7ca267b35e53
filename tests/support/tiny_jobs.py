"""Tiny C++ jobs, and a compiler that runs a line of shell from each source first. That line is the fault.

Its parent, $PPID, is the builder. $TEST_NODE names the node, and is empty in the test's own helpers.
"""

import ctypes
import itertools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from raycompile.client import registry
from raycompile.client.ticket import BuildRequest
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import CppBuild, CppStep, Job
from raycompile.jobs.places import Places
from raycompile.jobs.protocol import Priority
from raycompile.jobs.toolchain import Toolchain
from raycompile.settings import Settings
from tests.support.cluster import eventually, named

SEGFAULT = "echo last words >/proc/$PPID/fd/2; kill -SEGV $PPID; sleep 60"
HANG = "sleep 600"

_COMPILER = """#!/bin/sh
if [ -e k.cpp ]; then
    echo "$(sed -n 's|.*return \\(.*\\);.*|\\1|p' k.cpp) $$ $PPID ${TEST_NODE:-here}" >>"%s"
    eval "$(sed -n 's|^//! ||p' k.cpp)"
fi
exec g++ "$@"
"""


def on_nodes(fault):
    return f'if [ -n "$TEST_NODE" ]; then {fault}; fi'


class Run(NamedTuple):
    """One start of the compiler."""

    number: int
    compiler: int
    builder: int
    node: str


class TinyJobs:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.address = None
        self._log, self._gate, self.compiler = (self.folder / name for name in ("runs", "gate", "cxx"))
        if not self.compiler.exists():
            self._log.touch()
            self.compiler.write_text(_COMPILER % self._log)
            self.compiler.chmod(0o755)
        self.toolchain = Toolchain.describe("cpp", ["compiler"], {}, Places.here(str(self.compiler)))
        self.at_gate = f"until [ -e {self._gate} ]; do sleep 0.05; done"
        self._ids = itertools.count()

    def open_gate(self):
        self._gate.touch()

    def first_time(self, fault):
        return f"if mkdir {self.folder}/once{next(self._ids)} 2>/dev/null; then {fault}; fi"

    def job(self, number, fault="", extra=""):
        """A library whose function returns `number`."""
        source = f'//! {fault}\n//{self.folder}\nextern "C" int answer() {{ return {number}; }}\n{extra}'
        build = CppBuild({"k.cpp": source}, (CppStep(("-shared", "-fPIC"), ("k.cpp",), (), "k.so", None),))
        return Job(self.toolchain.key(build), f"kernel_{number}", self.toolchain, build)

    def request(self, job, priority=Priority.AWAITED, is_candidate=False, store=None, **settings):
        """Without fallback, unless the test asks for it."""
        settings = {"address": self.address, "fallback": False, **settings}
        if not settings["fallback"]:
            settings.setdefault("worker_wait_s", 120)
        folder = self.folder / f"out{os.getpid()}.{next(self._ids)}"
        destination = Destination(str(folder), (("k.so", "k.so"),))
        return BuildRequest(
            job, destination, Settings(**settings), priority, is_candidate, str(self.folder / "failed"), store
        )

    def submit(self, number, fault="", extra="", **how):
        request = self.request(self.job(number, fault, extra), **how)
        return registry.client_for(request.settings.cluster).submit(request)

    def runs(self, number=None):
        lines = map(str.split, self._log.read_text().splitlines())
        runs = [Run(*map(int, words[:3]), words[3]) for words in lines]
        return [run for run in runs if number in (None, run.number)]

    def running(self, number):
        """Wait until that job's compiler has started."""
        return eventually(lambda: self.runs(number))[-1]

    def script(self, body):
        """The command for another process, which has this tiny_jobs as `tiny_jobs`."""
        start = "import os, sys, time, raycompile; from tests.support.tiny_jobs import *\n"
        return [
            sys.executable,
            "-c",
            f"{start}tiny_jobs = TinyJobs({str(self.folder)!r})\n"
            f"tiny_jobs.address = {self.address!r}\n{body}",
        ]


def answer(build, timeout_s=120):
    """Wait for the library, load it and call it."""
    build.result(timeout_s)
    return ctypes.CDLL(os.path.join(build.request.destination.folder, "k.so")).answer()


def sidecars(owner=None):
    return named(psutil.Process(owner).children(), "raycompile.cluster.sidecar.main")
