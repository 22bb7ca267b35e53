"""Triton kernels as users write them."""

import torch
import triton
import triton.language as tl


@triton.jit
def _doubled(values):
    return values * 2


@triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 512}, num_warps=8)], key=["size"])
@triton.jit
def double_and_add_kernel(first, second, out, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    tl.store(
        out + offsets, _doubled(tl.load(first + offsets, inside)) + tl.load(second + offsets, inside), inside
    )


@triton.jit
def wrong_kernel(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)


def double_and_add(x, y):
    out = torch.empty_like(x)
    double_and_add_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel())
    return out


def wrong(x):
    out = torch.empty_like(x)
    wrong_kernel[(1,)](out, BLOCK=100)  # Not a power of two.
    return out
