"""The keys under which ranks and jobs share tuning results. docs/store.md says what they cover."""

import builtins
import hashlib
import os
import re
import symtable
from collections.abc import Iterable

import torch
from torch._inductor import config
from torch._inductor.codecache import torch_key
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.kernels import triton_jobs
from raycompile.torch_api import torch_flags
from raycompile.torch_api.autotuner import config_to_json
from raycompile.torch_api.types import TritonConfig
from raycompile.tuning import sharing

_LIBRARIES = {"tl", "tl_math", "libdevice", "triton_helpers", *vars(builtins)}
_INDEX_VARIABLE = re.compile(r"\b([xyz]|r\d_)\d+\b")


def timing_environment(index: int) -> str:
    """All that a timing depends on, apart from the candidates. The GPU's index is not part of it."""
    gpu = *sharing.gpu_model(index), torch_flags.cudnn_version()
    may_keep = config.autotune_local_cache and not config.force_disable_caches
    tag = torch.compiler.config.cache_key_tag if may_keep else os.urandom(16)
    return triton_jobs.toolchain().key(gpu, torch_key(), torch_flags.read(), tag)


def key(environment: str, *content: object) -> str:
    return hashlib.sha256(repr((environment, content)).encode()).hexdigest()


def _uses_its_modules_names(source: str) -> bool:
    """Whether it calls a function or reads a constant beside it. Triton's hash of the kernel covers those."""
    (function,) = symtable.symtable(source, "kernel", "exec").get_children()
    assert isinstance(function, symtable.Function)
    return not _LIBRARIES.issuperset(function.get_globals())


def kernel_identity(kernel: CachingAutotuner, configs: Iterable[TritonConfig]) -> tuple[object, ...]:
    """Leaves out names, so that a kernel which the scheduler has tuned under others is not tuned again."""
    numbers: dict[str, int] = {}
    body = _INDEX_VARIABLE.sub(
        lambda match: f"{match[1]}{numbers.setdefault(match[0], len(numbers))}",
        kernel.fn.src.partition("(")[2],
    )
    meta = {name: value for name, value in kernel.triton_meta.items() if name != "device"}
    search = {
        name: value for name, value in kernel.inductor_meta.items() if name.startswith("coordinate_descent")
    }
    return (
        body,
        kernel.fn.cache_key if _uses_its_modules_names(kernel.fn.src) else None,
        meta,
        kernel.size_hints,
        search,
        list(map(config_to_json, configs)),
    )


def search_key(environment: str, kernel: CachingAutotuner) -> str:
    """The key of the search for a kernel's config on a tuning actor."""
    return key(environment, "search ahead", kernel_identity(kernel, kernel.configs))
