"""The one list of the process's state that a graph's code depends on.

It goes into keys, and is put in force on an actor, or later in this process.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.fx.experimental._config
from torch._inductor import config

from raycompile.graph import op_templates
from raycompile.torch_api import torch_flags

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
_AUTOCAST_DEVICES = ("cpu", "cuda")


def _options(module: Any) -> dict[str, Any]:
    """Beside Inductor's own, the compiler reads only plain ones."""
    options: dict[str, Any] = module.get_config_copy()
    return {
        name: it
        for name, it in options.items()
        if module is config or isinstance(it, int | float | str | None)
    }


@dataclass(frozen=True)
class Switches:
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
    def capture(cls) -> "Switches":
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


class ThreadModes(NamedTuple):
    """The modes that a function is called in. They choose among operators and types as it is traced."""

    is_grad_enabled: bool
    is_inference: bool

    autocasts: tuple[tuple[torch.dtype, bool], ...]
    """For each of ``_AUTOCAST_DEVICES``: autocast's type, and whether it is on."""

    autocast_caches: bool

    @classmethod
    def capture(cls) -> "ThreadModes":
        autocasts = (
            (torch.get_autocast_dtype(it), torch.is_autocast_enabled(it)) for it in _AUTOCAST_DEVICES
        )
        is_inference = torch.is_inference_mode_enabled()
        return cls(torch.is_grad_enabled(), is_inference, tuple(autocasts), torch.is_autocast_cache_enabled())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.is_inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for device, (dtype, is_on) in zip(_AUTOCAST_DEVICES, self.autocasts, strict=True):
                # Also while it is off: the graph may turn it on, without naming a type.
                stack.enter_context(torch.autocast(device, dtype, is_on, self.autocast_caches))
            yield


@dataclass(frozen=True)
class ProcessState:
    options: list[dict[str, object]]
    """Those of each module in ``_CONFIGS``."""

    modes: ThreadModes
    switches: Switches
    op_patches: tuple[op_templates.Patch, ...] = ()

    @classmethod
    def capture(cls) -> "ProcessState":
        options = [_options(module) for module in _CONFIGS]
        return cls(options, ThreadModes.capture(), Switches.capture(), op_templates.capture())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.switches != (before := Switches.capture()):
                stack.callback(before.set)
                self.switches.set()
            for module, options in zip(_CONFIGS, self.options, strict=True):
                own = _options(module)
                changed = {name: it for name, it in options.items() if name in own and own[name] != it}
                stack.enter_context(module.patch(changed))
            stack.enter_context(op_templates.applied(self.op_patches))
            stack.enter_context(self.modes.restored())
            yield
