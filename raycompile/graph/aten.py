"""An ATen graph, as tracing leaves it for Inductor, and the generating of its code."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import count_calls
from torch._functorch._aot_autograd.logging_utils import track_graph_compiling
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config
from torch._inductor.codecache import FxGraphCache
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import BoxedDeviceIndex
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V
from torch._prims_common import make_channels_last_strides_for
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import SymExprPrinter, free_unbacked_symbols

from raycompile.torch_api.hook import Hook

Strides = tuple[str, ...]
"""As Inductor prints them, so that symbolic ones can travel too."""

_OUTPUT_STRIDES = "raycompile_output_strides"
_CHANNELS_LAST = "raycompile_channels_last"


class Corrections(NamedTuple):
    """What a forward graph's code turned out to hand to the backward graph, where that was not foreseen."""

    strides: tuple[tuple[int, Strides], ...] = ()
    """By the position among the backward graph's inputs."""

    is_partitioned: bool = False
    """Some of the forward graph runs outside CUDA graphs, so the addresses of saved tensors can change."""


class SavedTensor(NamedTuple):
    forward_output: int
    backward_input: int

    strides: Strides | None
    """Those that the backward graph expects. None if they depend on data."""


class CudaGraphs(NamedTuple):
    """What a forward graph's code tells its backward's about CUDA graphs, by Inductor's names."""

    cudagraphs: BoxedBool
    boxed_forward_device_index: BoxedDeviceIndex

    @classmethod
    def new(cls) -> "CudaGraphs":
        return cls(BoxedBool(config.triton.cudagraphs), BoxedDeviceIndex(None))


@dataclass(frozen=True)
class AtenGraph:
    module: GraphModule

    inputs: list[Any]
    """Fake tensors, symbolic sizes and generators."""

    options: dict[str, Any]
    """The arguments of ``compile_fx_inner`` that are plain data."""

    donated: list[int] | None
    """The inputs that a backward graph may overwrite."""

    @property
    def kind(self) -> str:
        is_backward, is_inference = self.options["is_backward"], self.options["is_inference"]
        return "backward" if is_backward else "inference" if is_inference else "forward"

    @property
    def needs_code(self) -> bool:
        """Inductor runs a graph that computes nothing as it is, and saves no entry for it."""
        return bool(count_calls(self.module.graph))

    @property
    def outputs(self) -> Sequence[Any]:
        return self.module.graph.output_node().args[0]  # type: ignore[no-any-return]

    @property
    def fixed_strides(self) -> dict[int, tuple[Any, ...]]:
        """By position: the strides that an output must have, in place of those that its operator gives."""
        return self.module.graph.output_node().meta.setdefault(_OUTPUT_STRIDES, {})  # type: ignore[no-any-return]

    def choose_layout(self, prefers_channels_last: bool) -> None:
        """Inductor would otherwise decide that from this graph's own convolutions."""
        self.module.graph.output_node().meta[_CHANNELS_LAST] = prefers_channels_last

    def restride_input(self, position: int, strides: Sequence[object]) -> None:
        """Inductor works out all other strides again from those of the inputs."""
        with torch.no_grad():
            self.inputs[position] = self.inputs[position].as_strided(self.inputs[position].shape, strides)

    def corrected(self, corrections: Corrections, fake_mode: FakeTensorMode) -> "AtenGraph":
        graph = replace(self, inputs=list(self.inputs), options=dict(self.options))
        with torch._dispatch.python.enable_python_dispatcher():
            for position, strides in corrections.strides:
                graph.restride_input(position, list(map(fake_mode.shape_env.deserialize_symexpr, strides)))
        if corrections.is_partitioned:
            weights = compile_fx.get_static_bw_input_idxs(self.module)
            graph.options["static_input_idxs"] = [
                it for it in self.options["static_input_idxs"] if it in weights
            ]
        return graph

    @contextlib.contextmanager
    def compiling(self, context: TracingContext) -> Iterator[None]:
        """The state that AOTAutograd would call Inductor in, for this graph's key and for its code."""
        context.fw_metadata = SimpleNamespace(bw_donated_idxs=self.donated)
        with (
            tracing(context),
            V.set_fake_mode(context.fake_mode),
            compiled_autograd._disable(),
            torch._dispatch.python.enable_python_dispatcher(),
            contextlib.nullcontext() if self.kind == "inference" else torch.no_grad(),
            torch._C._DisableAutocast(),
        ):
            yield

    def key(self) -> str | None:
        """In Inductor's cache, or None if it would not be cached. Call this while ``compiling``."""
        static = self.options["static_input_idxs"]
        for tensor in (
            it for index, it in enumerate(self.inputs) if index in static and getattr(it, "is_cuda", False)
        ):
            tensor._is_inductor_static = True
        to_check = compile_fx.get_input_idxs_to_check(self.inputs, static)
        found, _ = FxGraphCache.prepare_key(
            self.module, self.inputs, self._arguments(CudaGraphs.new()), to_check, False
        )
        return found and found[0]  # type: ignore[no-any-return]

    def generate(self, cuda_graphs: CudaGraphs, region_name: str | None = None) -> Any:
        """Inductor's code, from its cache if that has it. Call this while ``compiling``."""
        named = {"compile_region_name": region_name} if region_name else {}
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            constants = {id(it): it for it in self.module.buffers()}
            module = copy.deepcopy(self.module, constants)  # Inductor's passes change it.
        with track_graph_compiling(SimpleNamespace(aot_id=0), self.kind):  # Logs name the graph by this.
            return compile_fx.compile_fx_inner(module, self.inputs, **self._arguments(cuda_graphs), **named)

    def _arguments(self, cuda_graphs: CudaGraphs) -> dict[str, Any]:
        defaults = dict.fromkeys(("graph_id", "extern_node_serializer"), None)
        defaults |= dict.fromkeys(("cpp_wrapper", "fx_wrapper"), False)
        return defaults | self.options | cuda_graphs._asdict()


def foresee_saved_strides(
    forward: AtenGraph, backward: AtenGraph, saved: range, first_input: int
) -> list[SavedTensor]:
    """Give the backward graph the strides that the forward is likely to save, so that both start at once.

    Only lowering decides them. They are mostly the traced ones, or channels-last around convolutions.
    """
    inputs = dict(zip(forward.module.graph.find_nodes(op="placeholder"), forward.inputs, strict=True))
    images = _restrided_images(forward.module, inputs)
    if GraphLowering.decide_layout_opt(forward.module, is_inference=False):
        images.update(GraphLowering.find_nodes_prefer_channels_last(SimpleNamespace(module=forward.module)))
    fixed = {forward.outputs[position]: strides for position, strides in forward.fixed_strides.items()}

    def likely(output: Node) -> tuple[Any, ...]:
        value = inputs.get(output, output.meta["val"])
        # An input that fits both layouts, such as a 1 x 1 filter, is not copied.
        is_kept = output in inputs and value.is_contiguous(memory_format=torch.channels_last)
        is_image = output in images and value.dim() == 4 and not is_kept
        return fixed.get(output, make_channels_last_strides_for(value.shape) if is_image else value.stride())

    foreseen = []
    for position, output in enumerate(saved, first_input):
        expected = printed(strides := likely(forward.outputs[output]))
        if expected != printed(backward.inputs[position].stride()):
            backward.restride_input(position, strides)
        foreseen.append(SavedTensor(output, position, expected))
    return foreseen


def _restrided_images(forward: GraphModule, inputs: dict[Node, Any]) -> set[Node]:
    """Those that cross a cut with their channels last, and those made from them. Tracing saw neither so."""
    found = set[Node]()
    for node in (it for it in forward.graph.nodes if getattr(it.meta.get("val"), "ndim", 0) == 4):
        if node in inputs:
            is_restrided = printed(inputs[node].stride()) != printed(node.meta["val"].stride())
        else:
            is_restrided = not found.isdisjoint(node.all_input_nodes)
        if is_restrided:
            found.add(node)
    return found


def corrections_for(saved: Sequence[SavedTensor], forward_code: Any) -> Corrections:
    """``forward_code`` is what Inductor made of the forward graph. It need not be loaded."""
    if (found := getattr(forward_code, "output_strides", None)) is None:
        return Corrections()
    strides = ((it, found[it.forward_output]) for it in saved)
    is_partitioned = hasattr(compile_fx, "get_static_bw_input_idxs") and getattr(
        forward_code, "has_uncaptured_partition", len(forward_code.partition_maps or ()) > 1
    )
    return Corrections(
        tuple((it.backward_input, real) for it, real in strides if real not in (None, it.strides)),
        bool(is_partitioned and forward_code.partition_maps),
    )


def printed(strides: Sequence[Any]) -> Strides | None:
    if any(isinstance(it, torch.SymInt) and free_unbacked_symbols(it) for it in strides):
        return None
    return tuple(
        SymExprPrinter().doprint(it.node.expr) if isinstance(it, torch.SymInt) else str(it) for it in strides
    )


def _record_output_strides(original: Callable[[GraphModule], None], gm: GraphModule) -> None:
    """Inductor gives each of the user's outputs the strides that this function has noted for it."""
    original(gm)
    notes = gm.graph.output_node().meta
    if fixed := notes.get(_OUTPUT_STRIDES):
        traced = enumerate(notes["original_output_strides"])
        notes["original_output_strides"] = [fixed.get(position, strides) for position, strides in traced]


def _decide_layout(original: Callable[..., bool], gm: GraphModule, **kwargs: object) -> bool:
    notes = gm.graph.output_node().meta if isinstance(gm, GraphModule) else {}
    return notes[_CHANNELS_LAST] if _CHANNELS_LAST in notes else original(gm, **kwargs)


HOOKS = [
    Hook("torch._inductor.compile_fx:record_original_output_strides", ("gm",), _record_output_strides),
    Hook("torch._inductor.graph:GraphLowering.decide_layout_opt", ("gm",), _decide_layout),
]
