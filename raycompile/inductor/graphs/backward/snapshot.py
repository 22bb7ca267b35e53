"""A backward graph, with all of the driver's state that its code depends on."""

import contextlib
import functools
import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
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

from raycompile.inductor.core import torch_flags
from raycompile.inductor.graphs.backward import device_facts
from raycompile.inductor.graphs.fingerprint import is_users_code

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


@dataclass(frozen=True)
class ProcessState:
    """The settings of the driver that Inductor reads, and the answers that only the driver can get."""

    options: list[dict[str, object]]
    """Those of each module in ``_CONFIGS``."""

    fallbacks: _LoweringSerializer
    flags: list[object]
    dtype: torch.dtype
    threads: int
    is_deterministic: bool
    only_warns: bool
    system: object
    triton_hash: str | None

    isas: list[cpu_vec_isa.VecISA] | None
    """None if the driver has not probed its CPU."""

    @classmethod
    def capture(cls, is_for_gpu: bool) -> "ProcessState":
        has_isas = not is_for_gpu or cpu_vec_isa.valid_vec_isa_list.cache_info().currsize
        return cls(
            options=[_options(module) for module in _CONFIGS],
            fallbacks=_LoweringSerializer(),
            flags=torch_flags.flags(),
            dtype=torch.get_default_dtype(),
            threads=torch.get_num_threads(),
            is_deterministic=torch.are_deterministic_algorithms_enabled(),
            only_warns=torch.is_deterministic_algorithms_warn_only_enabled(),
            system=CacheBase.get_system(),
            triton_hash=_triton.triton_hash_with_backend() if is_for_gpu else None,
            isas=cpu_vec_isa.valid_vec_isa_list() if has_isas else None,
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """The options hold within the block. The rest changes this process for good."""
        torch_flags.set_flags(self.flags)
        torch.set_default_dtype(self.dtype)
        torch.set_num_threads(self.threads)
        torch.use_deterministic_algorithms(self.is_deterministic, warn_only=self.only_warns)
        CacheBase.get_system = lambda: self.system
        vars(_triton).update(triton_hash_with_backend=lambda: self.triton_hash)
        vars(cpu_vec_isa).update(
            valid_vec_isa_list=lambda: (
                device_facts.refuse("the CPU's probes") if self.isas is None else self.isas
            )
        )
        for isa in self.isas or ():
            type(isa).__bool__ = lambda _: True  # Each has passed its probes.
        with contextlib.ExitStack() as stack:
            for module, options in zip(_CONFIGS, self.options, strict=True):
                own = _options(module)
                stack.enter_context(
                    module.patch({name: it for name, it in options.items() if own.get(name) != it})
                )
            stack.enter_context(self.fallbacks.patch())
            yield


@dataclass(frozen=True)
class GraphSnapshot:
    graph: torch.fx.GraphModule
    config_extra: compile_fx.CompilerConfigExtra

    kwargs: dict[str, Any]
    """Those that Inductor gave to the forward graph's compile."""

    names: list[str] | None
    donated: list[int] | None
    process: ProcessState

    @classmethod
    def capture(
        cls,
        graph: torch.fx.GraphModule,
        config_extra: compile_fx.CompilerConfigExtra,
        kwargs: dict[str, Any],
        is_for_gpu: bool,
    ) -> "GraphSnapshot":
        """Call this as the forward graph's compile starts, during which Inductor changes some options."""
        names = TracingContext.get().aot_graph_name
        names = names and [name.replace("forward", "backward") for name in names]
        return cls(graph, config_extra, kwargs, names, get_donated_idxs(), ProcessState.capture(is_for_gpu))

    def dumps(self, inputs: list[object]) -> bytes:
        """The inputs come separately, since the forward graph's lowering may still change their strides."""
        options = Options(ops_filter=None, node_metadata_key_filter=_is_for_codegen)
        _Pickler(stream := io.BytesIO(), options).dump((self, inputs))
        return stream.getvalue()


def compile_snapshot(dumped: bytes) -> None:
    """Runs in the helper."""
    _storage.cache_clear()
    snapshot: GraphSnapshot
    snapshot, inputs = GraphPickler.loads(dumped, _mode())
    gpus_used = [it.device.index for it in inputs if isinstance(it, torch.Tensor) and it.is_cuda]
    if snapshot.config_extra.cudagraphs and gpus_used:  # The end of the forward graph's compile sets this.
        snapshot.kwargs["boxed_forward_device_index"].set(gpus_used[0])
    tracing_context = TracingContext(_mode())
    tracing_context.aot_graph_name = snapshot.names
    tracing_context.fw_metadata = SimpleNamespace(bw_donated_idxs=snapshot.donated)
    with tracing(tracing_context), torch.no_grad(), snapshot.process.restored():
        inner = functools.partial(compile_fx.compile_fx_inner, **snapshot.kwargs)
        compile_fx.compile_fx_backward(snapshot.graph, inputs, snapshot.config_extra, inner)
