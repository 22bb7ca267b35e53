"""Has the workers that a compile will need started before its first kernel is generated."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch.utils._triton import has_triton_package

from raycompile.compilation import context
from raycompile.frontend.warmup.requests import Warmup
from raycompile.torch_api.hook import Hook, are_installed
from raycompile.torch_api.traits import tunes_widely, uses_gpu

log = logging.getLogger(__name__)


def warm(warmup: Warmup, is_for_gpu: bool) -> None:
    """This is only a hint, so it never raises. Its imports are late, since any may fail on a new torch."""
    if warmup.compilation.is_serial or (is_for_gpu and not has_triton_package()):
        return
    try:
        if is_for_gpu:
            _warm_for_gpu(warmup)
        else:
            from raycompile.frontend.warmup import cpu

            cpu.warm(warmup)
    except Exception:
        log.debug("cannot describe this machine's toolchain", exc_info=True)


def _warm_for_gpu(warmup: Warmup) -> None:
    from raycompile.frontend.warmup import triton
    from raycompile.kernels import triton_jobs

    warmup.start_workers(triton_jobs.toolchain())
    if are_installed(triton.HOOKS):
        triton.start()
    if tunes_widely() and not torch.version.hip:
        from raycompile.tuning import gpu_lease, templates

        if are_installed(templates.HOOKS):
            request, client = gpu_lease.advance_notice(), warmup.compilation.builds.client
            warmup.unless_marked(lambda: client.call(request))


def _generate(
    original: Callable[..., object],
    gm: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    *args: object,
    **kwargs: object,
) -> object:
    """Inductor calls this when no cache has the graph, so workers are sure to be needed."""
    if (compilation := context.current()) is not None:
        warm(Warmup(compilation), uses_gpu(example_inputs))
    return original(gm, example_inputs, *args, **kwargs)


HOOKS = [Hook("torch._inductor.compile_fx:fx_codegen_and_compile", ("gm", "example_inputs"), _generate)]
