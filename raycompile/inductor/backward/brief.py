"""A backward graph, with all of the driver's state that its code depends on."""

import contextlib
import functools
import io
import pickle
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

from raycompile.inductor.backward import gpus
from raycompile.inductor.fingerprint import is_users_code
from raycompile.workers import conditions

_CONFIGS = (config, torch._dynamo.config, torch._functorch.config, torch.compiler.config)


class _Pickler(GraphPickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, FakeTensor) and value.layout == torch.strided:
            # GraphPickler's own way is slow, and loses the size of a view's storage, which is in the key.
            storage = value.untyped_storage()
            view = value.storage_offset(), tuple(value.shape), value.stride()
            return _fake, (
                storage._cdata,
                storage.nbytes(),
                view,
                value.dtype,
                value.device,
                value.requires_grad,
            )
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            raise pickle.PicklingError("it has a constant on the GPU")
        if is_users_code(value):
            raise pickle.PicklingError(f"{value} is not part of torch")
        return super().reducer_override(value)


@functools.cache
def _mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


@functools.cache
def _storage(_identity: int, size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device="meta")


def _fake(storage: int, size: int, view: Any, dtype: Any, device: Any, requires_grad: bool) -> FakeTensor:
    meta = torch.empty(0, dtype=dtype, device="meta").set_(_storage(storage, size), *view)
    return FakeTensor(_mode(), meta.requires_grad_(requires_grad), device)


def _is_for_codegen(key: str) -> bool:
    """Leaves out the nodes' module stacks, which name the user's classes."""
    return not key.endswith("_stack") and key not in ("desc", "tensor_meta")


def _options(module: Any) -> dict[str, Any]:
    """Beside Inductor's own, it reads only plain ones."""
    options: dict[str, Any] = module.get_config_copy()
    return {name: it for name, it in options.items() if module is config or isinstance(it, (int, float, str))}


def begin(graph: Any, extra: Any, kwargs: dict[str, Any], is_for_gpu: bool) -> SimpleNamespace:
    """From the start of the forward graph's compile, during which Inductor changes some of its options."""
    names = TracingContext.get().aot_graph_name
    has_isas = not is_for_gpu or cpu_vec_isa.valid_vec_isa_list.cache_info().currsize
    return SimpleNamespace(
        graph=graph,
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
        backend=_triton.triton_hash_with_backend() if is_for_gpu else None,
        isas=cpu_vec_isa.valid_vec_isa_list() if has_isas else None,
    )


def finish(brief: SimpleNamespace, inputs: list[Any]) -> bytes:
    options = Options(ops_filter=None, node_metadata_key_filter=_is_for_codegen)
    _Pickler(stream := io.BytesIO(), options).dump((brief, inputs))
    return stream.getvalue()


def carry_out(finished: bytes) -> None:
    """Compile it. This changes the process for good."""
    _storage.cache_clear()
    brief, inputs = GraphPickler.loads(finished, _mode())
    gpus_used = [it.device.index for it in inputs if isinstance(it, torch.Tensor) and it.is_cuda]
    if brief.extra.cudagraphs and gpus_used:  # The end of the forward graph's compile will set this.
        brief.kwargs["boxed_forward_device_index"].set(gpus_used[0])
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
    context = TracingContext(_mode())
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
        compile_fx.compile_fx_backward(brief.graph, inputs, brief.extra, inner)
