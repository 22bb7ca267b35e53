"""All of the driver's state that a graph's code depends on, to be put in force elsewhere or later."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.fx.experimental._config
from torch._inductor import config, cpu_vec_isa
from torch._inductor.codecache import CacheBase
from torch.utils import _triton

from raycompile.inductor.core import torch_flags
from raycompile.inductor.core.thread_modes import ThreadModes
from raycompile.inductor.graphs.remote import device_facts

_CONFIGS = (
    *(config, torch._dynamo.config, torch._functorch.config, torch.compiler.config),
    torch.fx.experimental._config,
)
_FLAGS = (
    *torch_flags.FLAGS,
    *("mkldnn.enabled", "mkldnn.deterministic", "mkldnn.matmul.fp32_precision", "mkldnn.conv.fp32_precision"),
    *("opt_einsum.enabled", "opt_einsum.strategy"),
)
_ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")


def _options(module: Any) -> dict[str, Any]:
    """Beside Inductor's own, the compiler reads only plain ones."""
    options: dict[str, Any] = module.get_config_copy()
    return {
        name: it
        for name, it in options.items()
        if module is config or isinstance(it, int | float | str | None)
    }


@dataclass(frozen=True)
class _Switches:
    """What torch keeps for the whole process."""

    flags: list[object]

    matmul_precision: str | None
    """torch's older switch for TF32. It raises if that disagrees with the flags."""

    attention: list[bool]
    attention_order: list[int]
    attention_reduces_in_half: bool

    dtype: torch.dtype
    threads: int
    flushes_denormals: bool
    is_deterministic: bool
    only_warns: bool
    fills_empty_tensors: bool

    @classmethod
    def capture(cls) -> "_Switches":
        cuda, matmul_precision = torch.backends.cuda, None
        with contextlib.suppress(RuntimeError):
            matmul_precision = torch.get_float32_matmul_precision()
        return cls(
            flags=torch_flags.flags(_FLAGS),
            matmul_precision=matmul_precision,
            attention=[getattr(cuda, f"{backend}_sdp_enabled")() for backend in _ATTENTION_BACKENDS],
            attention_order=torch._C._get_sdp_priority_order(),
            attention_reduces_in_half=cuda.fp16_bf16_reduction_math_sdp_allowed(),
            dtype=torch.get_default_dtype(),
            threads=torch.get_num_threads(),
            flushes_denormals=torch_flags.flushes_denormals(),
            is_deterministic=torch.are_deterministic_algorithms_enabled(),
            only_warns=torch.is_deterministic_algorithms_warn_only_enabled(),
            fills_empty_tensors=torch.utils.deterministic.fill_uninitialized_memory,
        )

    def set(self) -> None:
        now = self.capture()
        if self.matmul_precision not in (None, now.matmul_precision):
            torch.set_float32_matmul_precision(self.matmul_precision)
        torch_flags.set_flags(self.flags, _FLAGS)
        for backend, is_enabled in zip(_ATTENTION_BACKENDS, self.attention, strict=True):
            getattr(torch.backends.cuda, f"enable_{backend}_sdp")(is_enabled)
        torch._C._set_sdp_priority_order(self.attention_order)
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(self.attention_reduces_in_half)
        torch.set_default_dtype(self.dtype)
        if self.threads != now.threads:
            torch.set_num_threads(self.threads)
        torch.set_flush_denormal(self.flushes_denormals)
        torch.use_deterministic_algorithms(self.is_deterministic, warn_only=self.only_warns)
        torch.utils.deterministic.fill_uninitialized_memory = self.fills_empty_tensors


@dataclass(frozen=True)
class ProcessState:
    options: list[dict[str, object]]
    """Those of each module in ``_CONFIGS``."""

    modes: ThreadModes
    switches: _Switches

    @classmethod
    def capture(cls) -> "ProcessState":
        return cls([_options(module) for module in _CONFIGS], ThreadModes.capture(), _Switches.capture())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.switches != (before := _Switches.capture()):
                stack.callback(before.set)
                self.switches.set()
            for module, options in zip(_CONFIGS, self.options, strict=True):
                own = _options(module)
                changed = {name: it for name, it in options.items() if name in own and own[name] != it}
                stack.enter_context(module.patch(changed))
            stack.enter_context(self.modes.restored())
            yield


@dataclass(frozen=True)
class Probed:
    """What Inductor finds out about its own machine, by hashing Triton and by building probes."""

    system: object
    triton_hash: str | None

    isas: list[cpu_vec_isa.VecISA] | None
    """None for a GPU's graph, which is not worth probing the CPU for."""

    @classmethod
    def here(cls, is_for_gpu: bool) -> "Probed":
        if is_for_gpu:
            return cls(CacheBase.get_system(), _triton.triton_hash_with_backend(), None)
        return cls(CacheBase.get_system(), None, cpu_vec_isa.valid_vec_isa_list())

    def adopt(self) -> None:
        """Inductor gets these answers in this process, for good."""
        isas = self.isas
        CacheBase.get_system = lambda: self.system
        vars(_triton).update(triton_hash_with_backend=lambda: self.triton_hash)
        vars(cpu_vec_isa).update(
            valid_vec_isa_list=lambda: device_facts.refuse("the CPU's probes") if isas is None else isas
        )
        for isa in isas or ():
            type(isa).__bool__ = lambda _: True  # Each has passed its probes.
