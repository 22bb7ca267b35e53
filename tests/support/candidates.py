"""An operator whose lowering chooses among template candidates, some of which misbehave on a real GPU."""

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate, autotune_select_algorithm

SIZE = 1024
SOUND, ILLEGAL_ACCESS, HANG = range(3)


@SymbolicGridFn
def _one_block(*args, **kwargs):
    return 1, 1, 1


_TEMPLATE = TritonTemplate(
    name="doubled",
    grid=_one_block,
    source="""
{{def_kernel("A")}}
    index = tl.arange(0, 1024)
    value = tl.load(A + index)
    if FAULT == 1:
        tl.store(A + index.to(tl.int64) + 2**44, value)
    if FAULT == 2:  # Ends by itself after half a minute, should nobody kill it.
        start = tl.extra.cuda.globaltimer()
        while tl.extra.cuda.globaltimer() - start < 30 * 10**9:
            value += 1
    doubled = value * 2
    mask = index >= 0
    {{store_output(("index",), "doubled", "mask", val_shape=("1024",))}}
""",
)


@torch.library.custom_op("raycompile_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor, fault: int) -> torch.Tensor:
    return x * 2


doubled.register_fake(lambda x, fault: torch.empty_like(x))


@register_lowering(torch.ops.raycompile_tests.doubled.default, type_promotion_kind=None)
def _lower(x, fault):
    x = ir.ExternKernel.realize_input(x)
    layout, choices = ir.FixedLayout(x.get_device(), x.get_dtype(), [SIZE]), []
    for warps, kind in ((2, fault), (4, SOUND), (8, SOUND)):
        error = _TEMPLATE.maybe_append_choice(
            choices, input_nodes=(x,), layout=layout, num_stages=1, num_warps=warps, FAULT=kind
        )
        assert error is None, error
    chosen = autotune_select_algorithm("doubled", choices, [x], layout)
    return chosen[0] if isinstance(chosen, tuple) else chosen
