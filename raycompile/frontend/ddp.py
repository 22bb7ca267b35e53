"""A hook that brings a DDP model's graph to the backend whole, before Dynamo splits it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from raycompile.compilation import context
from raycompile.frontend import pipeline
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.types import Compiled


def _split_for_ddp(
    original: Callable[..., Compiled], optimizer: Any, graph: GraphModule, inputs: Sequence[object]
) -> Compiled:
    """Dynamo cuts a DDP model's graph at each bucket of gradients, and compiles every part.

    The linker makes an autograd node for each bucket instead, from pieces that are compiled once.
    """
    backend = optimizer.backend_compile_fn
    wrapper = getattr(backend, "_torchdynamo_orig_backend", backend)
    as_stock = functools.partial(original, optimizer, graph, inputs)
    is_inductors = isinstance(wrapper, torch._TorchCompileInductorWrapper)
    if not (is_inductors and (wrapper.compiler_name == "raycompile" or context.is_enabled())):
        return as_stock()
    setattr(graph, pipeline.DDP_ROUTE, (optimizer.bucket_bytes_cap, as_stock))
    return backend(graph, inputs)  # type: ignore[no-any-return]


HOOKS = [
    Hook(
        "torch._dynamo.backends.distributed:DDPOptimizer.compile_fn",
        ("self", "gm", "example_inputs"),
        _split_for_ddp,
    ),
]
