"""Inductor's probes of which vector ISAs build and load. Each takes seconds, so its verdict is stored."""

import contextlib
import os
import platform
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch._inductor import cpu_vec_isa
from torch._inductor.runtime.cache_dir_utils import cache_dir

from raycompile.compilation import context
from raycompile.jobs import facts
from raycompile.kernels import cpp_jobs
from raycompile.report import activity
from raycompile.torch_api.hook import Hook

# By Inductor's cache folder and the probe's key.
_verdicts: dict[tuple[str, str], Future[bool]] = {}
os.register_at_fork(after_in_child=_verdicts.clear)


def identity() -> tuple[object, ...]:
    """All that decides Inductor's vector ISA, without its probes."""
    toolchain = None
    with contextlib.suppress(torch._inductor.exc.InvalidCxxCompiler):  # A GPU graph needs none.
        toolchain = cpp_jobs.isa_facts()
    capability = torch.backends.cpu.get_cpu_capability(), os.environ.get("ATEN_CPU_CAPABILITY")
    return platform.machine(), cpu_vec_isa.x86_isa_checker(), capability, facts.cpu_flags(), toolchain


def _check_build(original: Callable[..., bool], isa: Any, code: str) -> bool:
    """One probe. Threads share a verdict, and the store keeps a success. A failure may be temporary."""
    if (compilation := context.current()) is None:
        return original(isa, code)
    key = repr((identity(), isa.build_arch_flags(), code))
    if (verdict := _verdicts.setdefault((cache_dir(), key), mine := Future[bool]())) is not mine:
        with activity.waiting("the CPU's probes"):
            return verdict.result() or original(isa, code)
    works = False
    try:
        if not (works := compilation.store.fetch("probes", key) is not None) and (
            works := original(isa, code)
        ):
            compilation.store.put("probes", key, b"ok")
    finally:
        mine.set_result(works)
    return works


HOOKS = [Hook("torch._inductor.cpu_vec_isa:VecISA.check_build", ("self", "code"), _check_build)]
