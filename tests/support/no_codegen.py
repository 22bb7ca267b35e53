"""Runs ATen graphs as they are, in place of Inductor's code. That is far quicker, and all else is real."""

import contextlib
from unittest import mock

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, inductor_prims
from torch._inductor.fx_passes.post_grad import view_to_reshape

from raycompile.graph.caching import fingerprint


@torch.library.custom_op(
    "prims::seeds_as_in_code", mutates_args=(), schema="(int count, Device device) -> Tensor"
)
def _seeds(count, device):
    """It is an operator, since that is all that a checkpoint's wrapper takes."""
    limits = torch.iinfo(torch.int64)
    return torch.randint(limits.min, limits.max, [count], device=device)


def _random(size, seed, mode, **_):
    """As in Inductor's code, the numbers depend on the seed alone."""
    return getattr(torch, mode)(size, generator=torch.Generator().manual_seed(seed.item() % 2**63))


_WITH_SEEDS = {
    inductor_prims.seeds: torch.ops.prims.seeds_as_in_code.default,
    inductor_prims.lookup_seed: lambda seeds, index: seeds[index],
    inductor_prims.random: _random,
}


def _as_it_is(graph, _inputs, **_options):
    for module in (it for it in graph.modules() if isinstance(it, torch.fx.GraphModule)):
        view_to_reshape(module)
        for node in module.graph.nodes:
            node.target = _WITH_SEEDS.get(node.target, node.target)
            if node.args and any(it is inductor_prims.seeds for it in node.args[:2]):  # Under a checkpoint.
                node.args = tuple(_WITH_SEEDS[it] if it is inductor_prims.seeds else it for it in node.args)
        module.recompile()
    return make_boxed_func(lambda *inputs: list(graph(*inputs)))


@contextlib.contextmanager
def no_codegen():
    with (
        mock.patch.object(compile_fx, "compile_fx_inner", _as_it_is),
        mock.patch.object(fingerprint, "STOCK", {*fingerprint.STOCK, "tests"}),
        torch._inductor.config.patch(force_disable_caches=True, compile_threads=1),
        mock.patch.dict("os.environ", TORCHINDUCTOR_COMPILE_THREADS="1"),
    ):
        yield
