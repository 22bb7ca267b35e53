"""Builds one of Inductor's C++ libraries with this machine's copy of the asker's compiler."""

import shlex
import subprocess
from pathlib import Path

from raycompile.jobs.job import CppBuild
from raycompile.jobs.toolchain import Places, Toolchain
from raycompile.workers.headers import precompiled
from raycompile.workers.rejection import RejectedError


def build(spec: CppBuild, toolchain: Toolchain, places: Places, folder: Path, temp: Path) -> dict[str, bytes]:
    for name, text in spec.sources.items():
        (folder / name).write_text(text, encoding="utf-8")
    for step in spec.steps:
        command = [places.compiler, *map(places.expand, step.flags)]
        if step.header is not None:
            command += ["-include", precompiled(step.header, command, toolchain.key(), temp)]
        command += [*step.inputs, "-o", step.output, *map(places.expand, step.link_flags)]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode != 0:
            output = done.stdout.decode(errors="replace")
            raise RejectedError(f"{shlex.join(command)}\n{output}", "CppCompileError")
    return {step.output: (folder / step.output).read_bytes() for step in spec.steps}
