"""Turns Inductor's call of ``triton.compile`` into a job."""

import functools
import os
from pathlib import Path

import cloudpickle
from torch._inductor.runtime import compile_tasks

from raycompile.jobs.job import Job, TritonBuild
from raycompile.jobs.toolchain import Toolchain
from raycompile.kernels import triton_calls
from raycompile.kernels.triton_calls import CompileCall


def choose_tools() -> None:
    """Use the ptxas and libdevice that stock's workers would."""
    compile_tasks._set_triton_ptxas_path()
    if hasattr(compile_tasks, "_set_triton_libdevice_path"):
        compile_tasks._set_triton_libdevice_path()
    _forget_ptxas_version(os.environ.get("TRITON_PTXAS_PATH"), os.environ.get("TRITON_PTXAS_BLACKWELL_PATH"))


@functools.lru_cache(1)
def _forget_ptxas_version(*_paths: str | None) -> None:
    """Triton asks once a process, and would go on hashing the version of a ptxas that it no longer runs."""
    from triton.backends import backends

    if "nvidia" in backends:
        from triton.backends.nvidia.compiler import get_ptxas_version

        get_ptxas_version.cache_clear()


def toolchain() -> Toolchain:
    choose_tools()
    return triton_calls.toolchain()


def job(call: CompileCall) -> Job:
    source, function = call.source, call.source.fn.fn
    path = function.__code__.co_filename
    arguments = source.signature, source.constants, source.attrs, call.target, call.options_to_send()
    build = TritonBuild(
        source=Path(path).read_text(encoding="utf-8"),
        path=path,
        module=function.__module__,
        function=function.__name__,
        arguments=cloudpickle.dumps(arguments),
        hash=call.hash,
    )
    tools = toolchain()
    return Job(tools.key(call.hash), source.name, tools, build)
