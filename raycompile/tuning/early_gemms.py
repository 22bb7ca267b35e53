"""Starts on a GEMM's candidates long before lowering comes to it.

Those of a graph's first GEMMs are built during its passes or while actors trace it, when cores are idle.
The backward graph's are tuned while the forward graph waits for its own. We lower each GEMM alone, as far as
its candidates. The results are found later by content, so a wrong guess only wastes idle cores.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from raycompile.compilation import context
from raycompile.compilation.context import bound
from raycompile.torch_api.hook import Hook, are_installed
from raycompile.torch_api.traits import all_steps, tunes_widely
from raycompile.tuning import templates
from raycompile.tuning.templates import Ahead

log = logging.getLogger(__name__)

_GEMMS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)

_MOST_BEFORE_PASSES = 4  # Their builds keep 16 cores busy until lowering starts.
_ALIGNMENT = 8


def _gemms(graph: Any) -> list[Any]:
    """Each distinct one: its operator, and the shape, strides, type and device of each input."""
    found: dict[Any, None] = {}
    for node in graph.nodes:
        if node.target in _GEMMS and not node.kwargs:
            tensors = [argument.meta.get("val") for argument in node.args]
            if all(
                tensor is not None and tensor.is_cuda and not tensor._has_symbolic_sizes_strides
                for tensor in tensors
            ):
                inputs = tuple((tuple(it.shape), it.stride(), it.dtype, it.device) for it in tensors)
                found[node.target, inputs] = None
    return list(found)


def _partition(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """The forward graph is compiled next."""
    forward, backward = original(*args, **kwargs)
    if (compilation := context.current()) is not None and tunes_widely():
        compilation.idle_work[:] = [
            functools.partial(_pretune, Ahead.TUNING, *gemm) for gemm in _gemms(backward.graph)
        ]
    return forward, backward


def _compile_traced(
    original: Callable[..., Any], state: Any, capture: Any, *args: object, **kwargs: object
) -> Any:
    """The passes come next. Only a graph with no key in AOTAutograd's cache comes here on a warm start."""
    compilation, is_cold = context.current(), state.aot_config.cache_info is not None
    may_build = compilation and not compilation.is_serial and compilation.settings.on_miss != "raise"
    if is_cold and may_build and tunes_widely():
        gemms = [it for it in _gemms(capture.graph_module.graph) if _survives_passes(*it)]
        for gemm in gemms[:_MOST_BEFORE_PASSES]:
            _pretune(Ahead.BUILDS, *gemm)
    return original(state, capture, *args, **kwargs)


def for_linear_layers(graphs: Iterable[GraphModule]) -> Iterator[Callable[[], None]]:
    """Each call starts the builds for one GEMM that these graphs of Dynamo's will probably have."""
    if (config.max_autotune or config.max_autotune_gemm) and are_installed([*HOOKS, *templates.HOOKS]):
        steps = (step for graph in graphs for step in all_steps(graph))
        gemms = dict.fromkeys(_as_gemm(it) for it in steps if it.target is torch.nn.functional.linear)
        for gemm in [it for it in gemms if it and _survives_passes(*it)][:_MOST_BEFORE_PASSES]:
            yield functools.partial(_pretune, Ahead.BUILDS, *gemm)


def _as_gemm(linear: Node) -> Any:
    """In the form that ``_gemms`` gives, or None."""
    result, source, *_ = (it.meta.get("example_value") for it in (linear, *linear.all_input_nodes))
    for it in (result, source):
        if type(it) is not FakeTensor or not it.is_cuda or it._has_symbolic_sizes_strides or it.dim() < 2:
            return None
    rows, inner, columns = math.prod(result.shape[:-1]), source.shape[-1], result.shape[-1]
    forms: list[Any] = [((rows, inner), (inner, 1)), ((inner, columns), (1, inner))]
    operator = torch.ops.aten.mm.default
    if len(linear.all_input_nodes) > 2:
        operator, forms = torch.ops.aten.addmm.default, [((columns,), (1,)), *forms]
    return operator, tuple((*it, result.dtype, result.device) for it in forms)


def _survives_passes(operator: Any, inputs: Any) -> bool:
    """A batched GEMM may become part of an attention, and one of unaligned sizes may be padded."""
    sizes = (size for shape, *_ in inputs for size in shape)
    return operator is not torch.ops.aten.bmm.default and not any(size % _ALIGNMENT for size in sizes)


def _pretune(ahead: Ahead, operator: Any, inputs: Any) -> None:
    try:
        with contextlib.suppress(templates.CandidatesStarted), bound(templates.pretuning, ahead):
            _lower(operator, inputs)
    except Exception:
        log.debug("cannot lower a GEMM ahead", exc_info=True)


def _lower(operator: Any, inputs: Any) -> None:
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        tensors = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in inputs
        ]
        values = [*tensors, operator(*tensors)]
    graph = torch.fx.Graph()
    nodes = [graph.placeholder(f"input{index}") for index in range(len(tensors))]
    nodes.append(graph.call_function(operator, tuple(nodes)))
    for node, value in zip(nodes, values, strict=True):
        node.meta["val"] = value
    graph.output((nodes[-1],))
    with V.set_fake_mode(mode):
        lowering = GraphLowering(
            torch.fx.GraphModule({}, graph), tensors, shape_env=mode.shape_env, is_backward=True
        )
        with V.set_graph_handler(lowering):
            lowering.run(*tensors)


HOOKS = [
    Hook("torch._inductor.compile_fx:partition_fn", ("gm",), _partition),
    Hook(
        "torch._functorch.aot_autograd:aot_stage2_compile",
        ("aot_state", "aot_graph_capture"),
        _compile_traced,
    ),
]
