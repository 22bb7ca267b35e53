"""A graph's way from Dynamo to Inductor, through those features that this torch allows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch._guards import CompileContext
from torch._inductor import config
from torch.fx import GraphModule

from raycompile.inductor import features
from raycompile.inductor.compat.hook import Hook
from raycompile.inductor.compat.types import StockWrapper
from raycompile.inductor.core import context
from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.gc_thresholds import collecting_less
from raycompile.inductor.core.tasks import CompileAll, Compiled, CompileOne, Task, one_by_one
from raycompile.inductor.core.traits import is_from_dynamo
from raycompile.settings import resolve


def compile_graph(
    compilation: Compilation,
    graph: GraphModule,
    inputs: Sequence[object],
    options: dict[str, object],
    compile_one: CompileOne,
) -> Compiled:
    installation = features.install()
    compile_all: CompileAll = one_by_one
    may_send = installation.has("graph_actors") and compilation.settings.on_miss != "raise"
    if may_send:
        from raycompile.inductor.graphs.remote.dispatch import side_by_side as compile_all

    def compile_with(compile_all: CompileAll) -> Compiled:
        if not installation.has("pieces"):
            return compile_all([Task.whole(graph, inputs, compile_one)])[0]
        from raycompile.inductor.pieces import compiler

        return compiler.compile_graph(graph, inputs, compile_one, compilation.settings, compile_all)

    # A hit in AOTAutograd's cache loads kernels within this block, without compiling a graph.
    with compilation.kept_open(), context.entered(compilation), config.patch(options), collecting_less():
        wants_background = may_send and compilation.settings.background and not compilation.is_serial
        is_in_dynamo = is_from_dynamo(graph) and CompileContext.current_compile_id() is not None
        if not (wants_background and installation.has("background") and is_in_dynamo):
            return compile_with(compile_all)
        from raycompile.inductor.background.deferral import Deferral

        deferral = Deferral(compilation, graph, inputs)
        return deferral.runnable(compile_with(deferral.compile_all))


def _stock_backend(
    original: Callable[..., Compiled],
    wrapper: StockWrapper,
    graph: GraphModule,
    inputs: Sequence[object],
    **kwargs: Any,
) -> Compiled:
    """Under ``enable()``, this is the backend."""
    compile_one = functools.partial(original, wrapper, **kwargs)
    if not context.is_enabled():
        return compile_one(graph, inputs)
    options = {**wrapper.config, **(kwargs.get("config_patches") or {})}
    return compile_graph(
        Compilation(resolve(), options.get("compile_threads")), graph, inputs, options, compile_one
    )


HOOKS = [Hook("torch:_TorchCompileInductorWrapper.__call__", ("self", "model_", "inputs_"), _stock_backend)]
