"""Starts the further config that Inductor will want of a reduction that uses many registers.

Inductor learns that count as it loads the binary, and then builds the config with half the block, for one
kernel after another. The count is in the binary's file too, so those builds can start once that has come.
"""

import copy
import logging
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.compilation.compilation import Compilation
from raycompile.jobs.protocol import Priority
from raycompile.kernels import triton_builds
from raycompile.kernels.triton_builds import Binary
from raycompile.torch_api.types import TritonConfig

log = logging.getLogger(__name__)

# The attribute EIATTR_REGCOUNT in a cubin: its tag and length, a function's number, and the count.
_REGISTERS = re.compile(rb"\x04\x2f\x08\x00..\x00\x00(.)\x00\x00\x00", re.DOTALL)


class _Reduction(NamedTuple):
    compilation: Compilation
    kernel: CachingAutotuner
    binaries: Sequence[Binary]


_being_built: deque[_Reduction] = deque()


def watch(compilation: Compilation, kernel: CachingAutotuner, binaries: Sequence[Binary]) -> None:
    if kernel.heuristic_type == HeuristicType.REDUCTION and kernel.device_props.type == "cuda":
        _being_built.append(_Reduction(compilation, kernel, binaries))


def start_for_those_built() -> None:
    """Safe from any thread. Whatever this misses is built when Inductor asks for it."""
    for _ in range(len(_being_built)):
        try:
            compilation, kernel, binaries = reduction = _being_built.popleft()
            if any(it.build is not None and not it.build.done() for it in binaries):
                _being_built.append(reduction)
            elif not kernel.compile_results:
                triton_builds.start_all(compilation, kernel, _further(kernel, binaries), Priority.NEEDED)
        except Exception:
            log.debug("cannot tell which further config a reduction needs", exc_info=True)


def registers_of(folder: str) -> int:
    """For an entry of Triton's cache. Raises ValueError if it has no binary."""
    binaries = (it.read_bytes() for it in Path(folder).glob("*.cubin"))
    return max(ord(count) for binary in binaries for count in _REGISTERS.findall(binary))


def _further(kernel: CachingAutotuner, binaries: Sequence[Binary]) -> list[TritonConfig]:
    """Inductor's own rule decides, on a copy of the kernel that builds and loads nothing."""

    def result(config: TritonConfig, registers: int | None = None) -> SimpleNamespace:
        return SimpleNamespace(config=config, kernel=SimpleNamespace(n_regs=registers))

    results = [result(it.config, registers_of(it.entry)) for it in binaries]
    vars(stand_in := copy.copy(kernel)).update(
        compile_results=results, _precompile_config=result, _make_launchers=lambda: None
    )
    stand_in._dynamic_scale_rblock()
    return [it.config for it in results[len(binaries) :]]
