"""One small job of each kind, made as a compile would make it, for ``raycompile doctor``."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache, PyCodeCache

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.jobs import archive
from raycompile.jobs.job import Job
from raycompile.kernels import cpp_jobs
from raycompile.settings import Settings

_CPP = """
#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* out) { out[0] = std::sqrt(out[0]); }
"""

_TRITON = """
import triton
import triton.language as tl

@triton.jit
def doctors_kernel(out):
    tl.store(out, tl.sqrt(tl.load(out)))
"""


@dataclass(frozen=True)
class Sample:
    language: str
    job: Job

    check: Callable[[bytes], str]
    """Says what it saw of a node's result, or raises."""


def cpp(settings: Settings) -> Sample:
    tasks: list[Any] = []
    with context.entered(Compilation(replace(settings, force=True, store_mode="off"))):
        CppPythonBindingsCodeCache.load_pybinding_async(["float*"], _CPP, submit_fn=tasks.append)
    job, destination = cpp_jobs.job(tasks[0].args[1])

    def check(files: bytes) -> str:
        folder = tempfile.mkdtemp(dir=destination.folder)
        archive.install(files, replace(destination, folder=folder))
        path = os.path.join(folder, destination.names[-1][1])
        CppPythonBindingsCodeCache._load_library(path, os.path.basename(folder)).kernel(
            out := torch.tensor([9.0])
        )
        if out.item() != 3:
            raise ArithmeticError(f"it gives {out.item()} as the root of 9")
        return "it runs here"

    return Sample("C++", job, check)


def triton(_settings: Settings) -> Sample:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime import driver

    from raycompile.kernels import triton_jobs
    from raycompile.kernels.triton_calls import CompileCall

    triton_jobs.choose_tools()
    target = driver.active.get_current_target() if torch.cuda.is_available() else GPUTarget("cuda", 90, 32)
    source = ASTSource(PyCodeCache.load(_TRITON).doctors_kernel, {"out": "*fp32"})

    def check(files: bytes) -> str:
        if not any(content.startswith(b"\x7fELF") for content in archive.unpack(files).values()):
            raise archive.ArchiveError("the result holds no binary")
        return f"it has this machine's hash ({target.backend} {target.arch})"

    return Sample("Triton", triton_jobs.job(CompileCall(source, target, {})), check)
