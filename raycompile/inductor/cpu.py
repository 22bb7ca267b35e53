"""The fixed costs of a first CPU compile, which are started while Dynamo traces.

Inductor tests each vector ISA of this machine with a build that takes seconds, one after another, and then
precompiles a header for the best. We run those probes side by side, and start on the header that is needed
if they all pass.
"""

import contextlib
import contextvars
import copy
import functools
import os
import platform
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa
from torch._inductor.runtime.cache_dir_utils import cache_dir

from raycompile.inductor import cpp_jobs, scope
from raycompile.inductor.hook import Hook
from raycompile.inductor.session import Session
from raycompile.jobs.job import Job
from raycompile.report import activity


class _Probe(NamedTuple):
    isa: Any
    code: str


# By Inductor's cache folder and the probe's key.
_verdicts: dict[tuple[str, str], Future[bool]] = {}
os.register_at_fork(after_in_child=_verdicts.clear)


def identity() -> tuple[object, ...]:
    """All that decides Inductor's vector ISA, without its probes."""
    toolchain = None
    with contextlib.suppress(torch._inductor.exc.InvalidCxxCompiler):  # A GPU graph needs none.
        toolchain = cpp_jobs.isa_facts()
    capability = torch.backends.cpu.get_cpu_capability(), os.environ.get("ATEN_CPU_CAPABILITY")
    return platform.machine(), cpu_vec_isa.x86_isa_checker(), capability, _flags(), toolchain


@functools.cache
def _flags() -> str:
    with open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def warm(session: Session) -> None:
    isas, probes = _if_all_probes_pass(config.cpp.vec_isa_ok)
    if config.cpp_cache_precompile_headers and not config.cpp_wrapper and config.cpp.simdlen is None:
        header = _header_job(isas)
        session.warm(header.toolchain, header)
    else:
        session.warm(cpp_jobs.usual_toolchain())
    if not cpu_vec_isa.valid_vec_isa_list.cache_info().currsize:
        for probe in probes:
            run = functools.partial(contextvars.copy_context().run, _probe_ahead, session, probe)
            threading.Thread(target=run, name="raycompile-probe", daemon=True).start()


@functools.cache
def _if_all_probes_pass(_vec_isa_ok: bool | None) -> tuple[list[Any], list[_Probe]]:
    """Inductor's own logic finds this, on copies that its caches keep apart from the real ones."""
    if not (supported := cpu_vec_isa.x86_isa_checker()):
        return cpu_vec_isa.valid_vec_isa_list(), []
    probes: dict[tuple[str, str], _Probe] = {}

    def hopeful(isa: Any) -> Any:
        def check_build(self: Any, code: str) -> bool:
            vars(now := copy.copy(isa)).update(vars(self))
            probes.setdefault((now.build_arch_flags(), code), _Probe(now, code))
            return True

        return type("Hopeful", (type(isa),), {"check_build": check_build})()

    possible = [isa for isa in cpu_vec_isa.supported_vec_isa_list if set(str(isa).split()) <= set(supported)]
    return list(filter(None, map(hopeful, possible))), list(probes.values())


def _header_job(isas: list[Any]) -> Job:
    isa = invalid = cpu_vec_isa.invalid_vec_isa
    if isas:
        isa = cpu_vec_isa.get_isa_from_cpu_capability(os.getenv("ATEN_CPU_CAPABILITY"), isas, invalid)
    cache = codecache.CppPythonBindingsCodeCache
    options = cpp_builder.CppTorchDeviceOptions(
        vec_isa=isa, device_type="cpu", **cache.cpp_compile_command_flags
    )
    options.precompiled_header = cpp_jobs.plain_header(cache._get_uncompiled_header("cpu"))
    return cpp_jobs.header_job(cpp_builder.CppBuilder("header", [], options))


def _probe_ahead(session: Session, probe: _Probe) -> None:
    with scope.entered(session), contextlib.suppress(Exception):  # Inductor meets it again.
        probe.isa.check_build(probe.code)


def _check_build(original: Callable[..., bool], isa: Any, code: str) -> bool:
    """A failure may be a passing one, and is not stored."""
    if (session := scope.current()) is None:
        return original(isa, code)
    key = repr((identity(), isa.build_arch_flags(), code))
    if (verdict := _verdicts.setdefault((cache_dir(), key), mine := Future[bool]())) is not mine:
        with activity.waiting("the CPU's probes"):
            return verdict.result() or original(isa, code)
    works = False
    try:
        if not (works := session.fetch("probes", key) is not None) and (works := original(isa, code)):
            session.keep("probes", key, b"ok")
    finally:
        mine.set_result(works)
    return works


HOOKS = [Hook("torch._inductor.cpu_vec_isa:VecISA.check_build", ("self", "code"), _check_build)]
