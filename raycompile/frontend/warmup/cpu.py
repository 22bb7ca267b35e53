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
import threading
from typing import Any, NamedTuple

from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.jobs.job import Job
from raycompile.jobs.toolchain import Toolchain
from raycompile.kernels import cpp_jobs, cpu_isa
from raycompile.torch_api.hook import are_installed


class _Probe(NamedTuple):
    isa: Any
    code: str


def toolchain_and_header() -> tuple[Toolchain, Job | None]:
    if config.cpp_cache_precompile_headers and not config.cpp_wrapper and config.cpp.simdlen is None:
        header = _header_job(_if_all_probes_pass(config.cpp.vec_isa_ok)[0])
        return header.toolchain, header
    return cpp_jobs.usual_toolchain(), None


def start_probes(compilation: Compilation) -> None:
    if are_installed(cpu_isa.HOOKS) and not cpu_vec_isa.valid_vec_isa_list.cache_info().currsize:
        for probe in _if_all_probes_pass(config.cpp.vec_isa_ok)[1]:
            run = functools.partial(contextvars.copy_context().run, _probe_ahead, compilation, probe)
            threading.Thread(target=run, name="raycompile-probe", daemon=True).start()


@functools.cache
def _if_all_probes_pass(_vec_isa_ok: bool | None) -> tuple[list[Any], list[_Probe]]:
    """The ISAs and probes that Inductor would come to. Its own logic finds them, on copies of its ISAs."""
    if not (supported := cpu_vec_isa.x86_isa_checker()):
        return cpu_vec_isa.valid_vec_isa_list(), []
    probes: dict[tuple[str, str], _Probe] = {}

    def passing(isa: Any) -> Any:
        def check_build(self: Any, code: str) -> bool:
            vars(now := copy.copy(isa)).update(vars(self))
            probes.setdefault((now.build_arch_flags(), code), _Probe(now, code))
            return True

        return type("Passing", (type(isa),), {"check_build": check_build})()

    possible = [isa for isa in cpu_vec_isa.supported_vec_isa_list if set(str(isa).split()) <= set(supported)]
    return list(filter(None, map(passing, possible))), list(probes.values())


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


def _probe_ahead(compilation: Compilation, probe: _Probe) -> None:
    with (
        context.entered(compilation),
        contextlib.suppress(Exception),
    ):  # Inductor repeats this step, and raises the error itself.
        probe.isa.check_build(probe.code)
