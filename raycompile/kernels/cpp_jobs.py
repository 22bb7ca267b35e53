"""Turns the compiler runs of a C++, CUDA or HIP library into a job that means the same on any machine."""

import functools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch._inductor import cpp_builder
from torch._inductor.codecache import write

from raycompile.jobs import environment
from raycompile.jobs.archive import Destination
from raycompile.jobs.facts import content_fact, native_flags
from raycompile.jobs.job import CppBuild, CppStep, Job
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import Toolchain

_COMPILER_FACTS = ("compiler", "compiler build", "C library")
_ISA_FACTS = (*_COMPILER_FACTS, "torch", "torch build", "Python")
_FACTS = (*_ISA_FACTS, "torch headers", "standard headers")
_CUDA_FACTS = ("nvcc", "nvcc build", "host compiler", "host compiler build", "C library")
_HIP_FACTS = (*_COMPILER_FACTS, "standard headers")

_TEMPLATE_LIBRARY_BYTES = 4 * 2**30

_BATCHABLE = re.compile(
    r"#\s*(include <.*>|if.*|else|endif|pragma (omp|GCC ivdep|(GCC )?unroll).*"
    r"|define (PY_SSIZE_T_CLEAN|(un)?likely\(x\) .*))"  # The Python bindings have these.
)
_PLAIN_HEADER = "// Precompiled on the cluster.\n#include <{}>\n"


def plain_header(header: str) -> str:
    """A file that only includes ``header``. It serves a build here, and tells a job what to precompile."""
    return str(write(_PLAIN_HEADER.format(header), "h")[1])


def usual_toolchain() -> Toolchain:
    """What the job of a plain CPU kernel will ask for."""
    return _Translation(cpp_builder.get_cpp_compiler()).toolchain()


def usual_places() -> Places:
    return _places(cpp_builder.get_cpp_compiler(), os.environ.get("PATH"))


def isa_facts() -> tuple[tuple[str, str], ...]:
    """The part of the toolchain that decides which vector ISAs build. It is quicker to read than all."""
    return Toolchain.describe("cpp", _ISA_FACTS, {}, usual_places()).facts


def job(builders: Sequence[Any]) -> tuple[Job, Destination]:
    made, destination = _job("cpp", [shlex.split(builder.get_command_line()) for builder in builders], _FACTS)
    return replace(made, batch=_batch_of(made)), destination


def header_job(builder: Any) -> Job:
    """Precompiles the header of that builder, which has no sources."""
    made, _ = _job("cpp", [shlex.split(builder.get_command_line())], _FACTS)
    return replace(made, name="header")


def gpu_job(language: str, command: Sequence[str], source: str) -> tuple[Job, Destination]:
    """``language`` is ``cuda`` or ``hip``. Inductor appends to the source's file, so that is not read."""
    facts = _CUDA_FACTS if language == "cuda" else _HIP_FACTS
    made, destination = _job(language, [command], facts, source)
    return replace(made, toolchain=replace(made.toolchain, memory=_TEMPLATE_LIBRARY_BYTES)), destination


def _job(
    language: str, commands: Sequence[Sequence[str]], facts: Sequence[str], source: str | None = None
) -> tuple[Job, Destination]:
    translation = _Translation(commands[0][0], facts, source)
    steps = tuple(translation.step(command[1:]) for command in commands)
    toolchain = translation.toolchain()
    build = CppBuild(translation.sources, steps)
    folder, library = os.path.split(os.path.abspath(list(translation.outputs)[-1]))
    names = tuple((name, os.path.basename(path)) for path, name in translation.outputs.items())
    # Generated C++ calls every kernel "kernel", so the start of Inductor's name for the file says more.
    return Job(toolchain.key(build), f"{language}_{library[:12]}", toolchain, build), Destination(
        folder, names
    )


def _batch_of(made: Job) -> str:
    """Plain kernels with Python bindings can share a source file, if nothing in one can alter the next."""
    assert isinstance(made.build, CppBuild)
    if len(made.build.steps) > 1 or len(made.build.sources) != 1:
        return ""
    (source,) = made.build.sources.values()
    directives = re.findall(r"(?m)^\s*(#.*\S)", source)
    if "PyInit_kernel(" not in source or not all(map(_BATCHABLE.fullmatch, directives)):
        return ""
    return made.toolchain.key(made.build.steps, [line for line in directives if "include" in line])


class _Translation:
    """Files get plain names in the job: Inductor's own hash the command line, install paths and all."""

    def __init__(self, compiler: str, facts: Sequence[str] = _FACTS, source: str | None = None) -> None:
        self._places = _places(compiler, os.environ.get("PATH"))
        self._facts = set(facts)
        self._source = source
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
            elif word.endswith((".cpp", ".cu")) and os.path.isabs(word):
                inputs.append(name := f"source{len(self.sources)}{Path(word).suffix}")
                self.sources[name] = self._source or Path(word).read_text(encoding="utf-8")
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
        if not os.path.isabs(short):
            return short
        if Path(path).is_relative_to(packages := Path(self._places.torch).parent):
            short = f"@torch@/../{Path(path).relative_to(packages)}"
        self._facts.add(content_fact(short))
        return short


@functools.lru_cache(8)
def _places(compiler: str, _search_path: str | None) -> Places:
    return Places.here(compiler)
