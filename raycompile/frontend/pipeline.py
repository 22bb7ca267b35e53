"""What every way in does with a graph of Dynamo's, with those features that this torch allows."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._guards import CompileContext, TracingContext
from torch._inductor import compile_fx, config
from torch.fx import GraphModule

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.frontend import features
from raycompile.frontend.warmup.moments import Warmup, tracing
from raycompile.report import activity, graph_rows
from raycompile.report.counters import counters
from raycompile.settings import Settings, resolve
from raycompile.system.gc_thresholds import collecting_less
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import is_from_dynamo
from raycompile.torch_api.types import Compiled, StockWrapper

DDP_ROUTE = "_raycompile_ddp_route"
"""An attribute of a DDP model's graph: the buckets' size, and a function that splits it as stock does."""


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[object],
    settings: Settings,
    options: dict[str, Any],
    name: str | None,
) -> Compiled:
    """``options`` are Inductor's, and ``name`` is what ``torch.compile`` was given."""
    frame, warmup = CompileContext.current_compile_id(), tracing.get()
    with (
        graph_rows.row(f"{activity.outermost_step() or 'graph'} {frame or ''}".strip()),
        warmup.within_the_backend() if warmup else contextlib.nullcontext(),
    ):
        return _compile_graph(graph, inputs, settings, options, name)


def _compile_graph(
    graph: GraphModule,
    inputs: Sequence[object],
    settings: Settings,
    options: dict[str, Any],
    name: str | None,
) -> Compiled:
    installation = features.install()
    compilation = Compilation(settings, options.get("compile_threads"))
    Warmup(compilation, options=options).once_traced(graph, inputs)
    named = {"compile_region_name": name} if name else {}

    def as_stock(graph: GraphModule, inputs: Sequence[object], on_miss: Callable[[], None]) -> Compiled:
        def inner_compile(*args: object, **kwargs: object) -> Any:
            on_miss()
            # The backward graph is compiled at the first backward(), on one of autograd's threads.
            with context.entered(compilation):
                return compile_fx.compile_fx_inner(*args, **kwargs)

        return compile_fx.compile_fx(graph, inputs, inner_compile, config_patches=options, **named)  # type: ignore[no-any-return]

    # A hit in AOTAutograd's cache loads kernels within this block, without compiling a graph.
    with compilation.kept_open(), context.entered(compilation), config.patch(options), collecting_less():
        if not installation.has(features.GRAPH_STAGES):
            return as_stock(graph, inputs, lambda: None)
        if TracingContext.try_get() is None:
            counters.add_whole_graph("not_from_dynamo")
            return as_stock(graph, inputs, lambda: None)
        from raycompile.graph.call_context import CallContext
        from raycompile.graph.remote.early_jobs import EarlyJobs
        from raycompile.graph.request import Request, graph_name
        from raycompile.link.way import GraphCompile, Route

        warmup = tracing.get()
        route = Route(
            as_stock,
            installation.has("pieces"),
            installation.has("graph_actors"),
            warmup.first_layers.jobs if warmup and warmup.first_layers else EarlyJobs(),
            *vars(graph).pop(DDP_ROUTE, ()),
        )
        call, request = CallContext(compilation, name), Request(graph_name(), graph, inputs)
        is_in_dynamo = is_from_dynamo(graph) and CompileContext.current_compile_id() is not None
        if settings.background and is_in_dynamo and installation.has("background"):
            from raycompile.background import deferral

            return deferral.compile_or_defer(call, request, route)
        return GraphCompile(call, request, route).finish()


def _stock_backend(
    original: Callable[..., Compiled],
    wrapper: StockWrapper,
    graph: GraphModule,
    inputs: Sequence[object],
    *,
    config_patches: Mapping[str, Any] | None = None,
) -> Compiled:
    """Under ``enable()``, this is the backend."""
    if not context.is_enabled():
        return original(
            wrapper, graph, inputs, **({"config_patches": config_patches} if config_patches else {})
        )
    options = {**wrapper.config, **(config_patches or {})}
    return compile_graph(graph, inputs, resolve(), options, getattr(wrapper, "name", None))


HOOKS = [Hook("torch:_TorchCompileInductorWrapper.__call__", ("self", "model_", "inputs_"), _stock_backend)]
