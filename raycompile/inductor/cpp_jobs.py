"""Turns the compiler runs of one C++ library into a job that means the same on another machine."""

import functools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch._inductor import cpp_builder
from torch._inductor.codecache import write

from raycompile.jobs import environment
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import CppBuild, CppStep, Job
from raycompile.jobs.toolchain import Places, Toolchain, native_flags, path_fact

_FACTS = ("torch", "compiler", "C library", "Python")
_PLAIN_HEADER = "// Precompiled on the cluster.\n#include <{}>\n"


def plain_header(header: str) -> str:
    """A file that only includes ``header``. It serves a build here, and tells a job what to precompile."""
    return str(write(_PLAIN_HEADER.format(header), "h")[1])


def usual_toolchain() -> Toolchain:
    """What the job of a plain CPU kernel will ask for."""
    return _Translation(cpp_builder.get_cpp_compiler()).toolchain()


@functools.cache
def cpu_flags() -> str:
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def job(builders: Sequence[Any]) -> tuple[Job, Destination]:
    commands = [shlex.split(builder.get_command_line()) for builder in builders]
    translation = _Translation(commands[0][0])
    steps = tuple(translation.step(command[1:]) for command in commands)
    toolchain = translation.toolchain()
    build = CppBuild(translation.sources, steps)
    folder, library = os.path.split(os.path.abspath(builders[-1].get_target_file_path()))
    names = tuple((name, os.path.basename(path)) for path, name in translation.outputs.items())
    # Generated C++ calls every kernel "kernel", so the start of Inductor's name for the file says more.
    return Job(toolchain.key(build), f"cpp_{library[:12]}", toolchain, build), Destination(folder, names)


class _Translation:
    """Files get plain names in the job: Inductor's own hash the command line, install paths and all."""

    def __init__(self, compiler: str) -> None:
        self._places = _places(compiler, os.environ.get("PATH"))
        self._facts = set(_FACTS)
        self.outputs: dict[str, str] = {}
        self.sources: dict[str, str] = {}

    def toolchain(self) -> Toolchain:
        env = {
            name: os.pathsep.join(map(self._portable, value.split(os.pathsep)))
            for name, value in environment.travelling("cpp", os.environ).items()
        }
        return Toolchain.describe("cpp", sorted(self._facts), env, self._places)

    def step(self, arguments: Sequence[str]) -> CppStep:
        flags: list[str] = []
        inputs: list[str] = []
        link_flags: list[str] = []
        output, header = "", None
        words = iter(arguments)
        for word in words:
            if word == "-o":
                output = next(words)
            elif word == "-include":
                header, included = self._included(next(words), header)
                flags += included
            elif word in self.outputs:
                inputs.append(self.outputs[word])
            elif word.endswith(".cpp") and os.path.isabs(word):
                inputs.append(name := f"source{len(self.sources)}.cpp")
                self.sources[name] = Path(word).read_text(encoding="utf-8")
            else:
                (link_flags if output and word != "-c" else flags).extend(self._flag(word))
        self.outputs[output] = f"output{len(self.outputs)}{Path(output).suffix}"
        return CppStep(tuple(flags), tuple(inputs), tuple(link_flags), self.outputs[output], header)

    def _included(self, path: str, header: str | None) -> tuple[str | None, list[str]]:
        text = Path(path).read_text() if os.path.isfile(path) else ""
        if match := re.fullmatch(_PLAIN_HEADER.format("(.+)"), text):
            return match[1], []
        return header, ["-include", self._portable(path)]

    def _flag(self, word: str) -> Iterator[str]:
        if word.endswith("=native"):
            expanded = native_flags(self._places.compiler)
            if word == "-march=native" and any(flag.startswith("-march=") for flag in expanded):
                yield from expanded
                return
            self._facts.add("native CPU")  # Clang's expansion is not made of flags that its driver takes.
        elif match := re.fullmatch(r"(-I|-L|-isystem|)(/.*)", word):
            word = match[1] + self._portable(match[2])
        elif match := re.fullmatch(r"(-I|-L)(.+)", word):
            word = match[1] + self._portable(os.path.abspath(match[2]))
        yield word

    def _portable(self, path: str) -> str:
        """A path outside the known places must hold the same files on the worker."""
        short = self._places.shorten(path)
        if os.path.isabs(short):
            self._facts.add(path_fact(short))
        return short


@functools.lru_cache(8)
def _places(compiler: str, _search_path: str | None) -> Places:
    return Places.here(compiler)
