"""Builds Inductor's C++, CUDA and HIP libraries with this machine's copy of the asker's compiler."""

import re
import shlex
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from raycompile.jobs import archive
from raycompile.jobs.job import CppBatch, CppBuild, CppStep, Job, RejectedError
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import Toolchain
from raycompile.workers.handler import BuildHandler
from raycompile.workers.headers import precompiled

_EXPORTED = ("kernel", "PyInit_kernel")
_MARK = "raycompile: this library is kernel "


class CppHandler(BuildHandler):
    """Does a worker's C++, CUDA and HIP jobs."""

    def build(self, job: Job, folder: Path) -> dict[str, bytes]:
        compiler = Compiler(job.toolchain, self.setup.places, folder, self.lasting_temp)
        if isinstance(job.build, CppBatch):
            return compiler.build_batch(job.build)
        assert isinstance(job.build, CppBuild)
        return compiler.build(job.build)


@dataclass(frozen=True)
class Compiler:
    """Runs the compiler for one job, in ``folder``."""

    toolchain: Toolchain
    places: Places
    folder: Path

    lasting_temp: Path
    """Where precompiled headers are kept."""

    def build(self, spec: CppBuild) -> dict[str, bytes]:
        for name, text in spec.sources.items():
            (self.folder / name).write_text(text, encoding="utf-8")
        for step in spec.steps:
            command = self._with_header(step)
            if step.inputs:
                self._run(*command, *step.inputs, "-o", step.output, *self._expand(step.link_flags))
        return {step.output: (self.folder / step.output).read_bytes() for step in spec.steps if step.inputs}

    def build_batch(self, batch: CppBatch) -> dict[str, bytes]:
        """Build one library, and make of it a copy for each kernel. Returns their archives.

        Most of a small kernel's time goes into reading the header and linking against torch.
        """
        first = batch.builds[0]
        (source_name,) = first.sources
        combined = _combined([build.sources[source_name] for build in batch.builds], source_name)
        ((name, library),) = self.build(replace(first, sources={source_name: combined})).items()
        before, after = library.split(f"{_MARK}00".encode())
        return {
            str(index): archive.pack({name: before + f"{_MARK}{index:02}".encode() + after})
            for index in range(len(batch.builds))
        }

    def _expand(self, flags: tuple[str, ...]) -> list[str]:
        return [self.places.expand(flag) for flag in flags]

    def _with_header(self, step: CppStep) -> list[str]:
        command = [self.places.compiler, *self._expand(step.flags)]
        if step.header is None:
            return command
        return [
            *command,
            "-include",
            precompiled(step.header, command, self.toolchain.key(), self.lasting_temp),
        ]

    def _run(self, *command: str) -> None:
        done = subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode != 0:
            output = done.stdout.decode(errors="replace")
            raise RejectedError(f"{shlex.join(command)}\n{output}", "CppCompileError")


def _combined(sources: list[str], source_name: str) -> str:
    """One source with each kernel in a namespace. The number after _MARK selects the kernel to export."""
    # Once the headers have been read, their guards keep them out of the namespaces.
    lines = re.findall(r"(?m)^\s*(#\s*(?:include|define PY_SSIZE_T_CLEAN)\b.*)", sources[0])
    for index, source in enumerate(sources):
        lines += [f"namespace batched_{index} {{", *(f"#define {name} {name}_{index}" for name in _EXPORTED)]
        lines += [f'#line 1 "{source_name}"', source, *(f"#undef {name}" for name in _EXPORTED), "}"]
    modules = ", ".join(f"batched_{index}::PyInit_kernel_{index}" for index in range(len(sources)))
    lines.append(f"""
        PyMODINIT_FUNC PyInit_kernel(void) {{
            static volatile char mark[] = "{_MARK}00";
            static PyObject* (*const modules[])(void) = {{{modules}}};
            return modules[10 * (mark[{len(_MARK)}] - '0') + (mark[{len(_MARK) + 1}] - '0')]();
        }}
    """)
    return "\n".join(lines)
