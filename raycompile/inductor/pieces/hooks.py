"""A hook that brings a DDP model's graph to the cutter, before Dynamo splits it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch.fx import GraphModule

from raycompile.inductor.compat.hook import Hook
from raycompile.inductor.core import context, options
from raycompile.inductor.core.tasks import Compiled
from raycompile.inductor.pieces import compiler
from raycompile.inductor.pieces.flow import LeaveWholeError
from raycompile.settings import resolve


def _split_for_ddp(
    original: Callable[..., Compiled], optimizer: Any, graph: GraphModule, inputs: Sequence[object]
) -> Compiled:
    """Dynamo cuts a DDP model's graph at each bucket of gradients, and compiles every part.

    That is so that one bucket is reduced while the next is computed, which pieces allow just as well.
    """
    backend = optimizer.backend_compile_fn
    wrapper = getattr(backend, "_torchdynamo_orig_backend", backend)
    if isinstance(wrapper, torch._TorchCompileInductorWrapper):
        is_named = wrapper.compiler_name == "raycompile"
        if is_named or context.is_enabled():
            settings = options.split_options(None, wrapper.settings)[1] if is_named else resolve()
            with contextlib.suppress(LeaveWholeError), config.patch(wrapper.config):
                setattr(
                    graph,
                    compiler.PLAN,
                    compiler.make_plan(graph, inputs, settings, optimizer.bucket_bytes_cap),
                )
    compile_it = backend if hasattr(graph, compiler.PLAN) else functools.partial(original, optimizer)
    return compile_it(graph, inputs)


HOOKS = [
    Hook(
        "torch._dynamo.backends.distributed:DDPOptimizer.compile_fn",
        ("self", "gm", "example_inputs"),
        _split_for_ddp,
    ),
]
