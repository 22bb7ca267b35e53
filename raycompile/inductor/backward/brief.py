"""A backward graph, with all of the driver's state that its code depends on."""

import contextlib
import functools
import io
import pickle
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config, cpu_vec_isa
from torch._inductor.codecache import CacheBase
from torch._inductor.compile_fx_ext import _LoweringSerializer
from torch._inductor.utils import get_donated_idxs
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx._graph_pickler import GraphPickler, Options
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _triton

from raycompile.inductor.backward import changes, gpus
from raycompile.workers import conditions

_CONFIGS = (config, torch._dynamo.config, torch._functorch.config, torch.compiler.config)


class _Pickler(GraphPickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if changes.is_foreign(value):
            raise pickle.PicklingError(f"{value} is not part of torch")
        if isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor) and not value.is_cpu:
            raise pickle.PicklingError("it has a constant on the GPU")
        return super().reducer_override(value)


def _dump(value: object) -> bytes:
    """Leaves out the nodes' module stacks, which name the user's classes."""
    options = Options(ops_filter=None, node_metadata_key_filter=_is_for_codegen)
    _Pickler(stream := io.BytesIO(), options).dump(value)
    return stream.getvalue()


def _is_for_codegen(key: str) -> bool:
    return not key.endswith("_stack") and key not in ("desc", "tensor_meta")


def _options(module: Any) -> dict[str, Any]:
    """Beside Inductor's own, it reads only plain ones."""
    options: dict[str, Any] = module.get_config_copy()
    return {name: it for name, it in options.items() if module is config or isinstance(it, (int, float, str))}


def begin(extra: Any, kwargs: dict[str, Any]) -> SimpleNamespace:
    """From the start of the forward graph's compile, during which Inductor changes some of its options."""
    names = TracingContext.get().aot_graph_name
    return SimpleNamespace(
        extra=extra,
        kwargs=kwargs,
        names=names and [name.replace("forward", "backward") for name in names],
        donated=get_donated_idxs(),
        options=[_options(module) for module in _CONFIGS],
        fallbacks=_LoweringSerializer(),
        flags=conditions.flags(),
        dtype=torch.get_default_dtype(),
        threads=torch.get_num_threads(),
        is_deterministic=torch.are_deterministic_algorithms_enabled(),
        only_warns=torch.is_deterministic_algorithms_warn_only_enabled(),
        system=CacheBase.get_system(),
    )


def finish(brief: SimpleNamespace, graph: Any, inputs: list[Any], devices: Collection[str]) -> bytes:
    brief.graph, brief.inputs = graph, inputs
    brief.backend = _triton.triton_hash_with_backend() if "cuda" in devices else None
    brief.isas = cpu_vec_isa.valid_vec_isa_list() if "cpu" in devices else None
    return _dump(brief)


def carry_out(written: bytes) -> None:
    """Compile it, in a process that does nothing afterwards."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    brief: Any = GraphPickler.loads(written, mode)
    conditions.set_flags(brief.flags)
    torch.set_default_dtype(brief.dtype)
    torch.set_num_threads(brief.threads)
    torch.use_deterministic_algorithms(brief.is_deterministic, warn_only=brief.only_warns)
    CacheBase.get_system = lambda: brief.system
    vars(_triton).update(triton_hash_with_backend=lambda: brief.backend)
    vars(cpu_vec_isa).update(
        valid_vec_isa_list=lambda: gpus.refuse("the CPU's probes") if brief.isas is None else brief.isas
    )
    for isa in brief.isas or ():
        type(isa).__bool__ = lambda _: True  # Each has passed its probes.
    context = TracingContext(mode)
    context.aot_graph_name = brief.names
    context.fw_metadata = SimpleNamespace(bw_donated_idxs=brief.donated)
    with contextlib.ExitStack() as stack, tracing(context), torch.no_grad():
        for module, options in zip(_CONFIGS, brief.options, strict=True):
            own = _options(module)
            stack.enter_context(
                module.patch({name: it for name, it in options.items() if own.get(name) != it})
            )
        stack.enter_context(brief.fallbacks.patch())
        inner = functools.partial(compile_fx.compile_fx_inner, **brief.kwargs)
        compile_fx.compile_fx_backward(brief.graph, brief.inputs, brief.extra, inner)
