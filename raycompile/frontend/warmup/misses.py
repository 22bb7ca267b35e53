"""Tells the warm-up of each graph that no cache has."""

from collections.abc import Callable, Sequence

import torch

from raycompile.compilation import context
from raycompile.frontend.warmup.moments import Warmup
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import uses_gpu


def _generate(
    original: Callable[..., object],
    gm: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    *args: object,
    **kwargs: object,
) -> object:
    """Inductor calls this when no cache has the graph, so workers are sure to be needed."""
    if (compilation := context.current()) is not None:
        Warmup(compilation).before_generating(uses_gpu(example_inputs))
    return original(gm, example_inputs, *args, **kwargs)


HOOKS = [Hook("torch._inductor.compile_fx:fx_codegen_and_compile", ("gm", "example_inputs"), _generate)]
