"""The life of one graph's compilation: it opens before lowering, waits for its kernels, and closes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from raycompile.compilation import context
from raycompile.compilation.errors import tuning_may_stop
from raycompile.compilation.futures import PromotableFuture
from raycompile.errors import RaycompileError
from raycompile.report import activity
from raycompile.system.gc_thresholds import collecting_less
from raycompile.torch_api.hook import Hook


def _compile_graph(
    original: Callable[..., Any],
    gm: GraphModule,
    example_inputs: Sequence[object],
    *args: object,
    **kwargs: object,
) -> Any:
    """Every graph, forward or backward, is lowered, tuned and loaded within this call."""
    if (outer := context.current()) is None:
        return original(gm, example_inputs, *args, **kwargs)
    compilation = outer.for_one_graph()
    kind = (
        "backward" if kwargs.get("is_backward") else "inference" if kwargs.get("is_inference") else "forward"
    )
    name = f"{kind} graph {torch._guards.CompileContext.current_compile_id() or ''}".strip()
    with (
        activity.compiling(name, compilation.settings),
        compilation.kept_open(),
        context.entered(compilation),
        tuning_may_stop(),
        collecting_less(),
    ):
        return original(gm, example_inputs, *args, **kwargs)


def _wait(original: Callable[..., None], compiler: Any, names: dict[str, Any]) -> None:
    """The generated module waits here for all its kernels, one after another."""
    held = [value.future for value in list(names.values()) if type(value).__name__ == "LambdaFuture"]
    futures = [future for future in held if isinstance(future, PromotableFuture)]
    for future in futures:
        future.promote()
    if (compilation := context.current()) is not None:
        compilation.builds.promote_libraries()
        compilation.do_idle_work(until=lambda: all(future.done() for future in futures))
    try:
        original(compiler, names)
    except RuntimeError as error:
        # Inductor swaps a BrokenProcessPool for a general message, and later drops the cause.
        if isinstance(error.__cause__, RaycompileError):
            raise error.__cause__ from None
        raise


HOOKS = [
    Hook("torch._inductor.compile_fx:_compile_fx_inner", ("gm", "example_inputs"), _compile_graph),
    Hook("torch._inductor.async_compile:AsyncCompile.wait", ("self", "scope"), _wait),
]
