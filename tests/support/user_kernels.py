"""Triton kernels as users write them."""

import contextlib
from unittest import mock

import torch
import triton
import triton.language as tl
from torch._inductor.async_compile import AsyncCompile

from tests.support.fake_gpu import compile_only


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


def load_one_that_needs_torch():
    """The source of a generated kernel, with a line that the workers' stand-ins cannot run."""
    sources = []
    original = AsyncCompile.triton

    def record(compiler, name, source, *args, **kwargs):
        sources.append((name, source))
        raise InterruptedError

    with mock.patch.object(AsyncCompile, "triton", record), contextlib.suppress(Exception):
        compile_only(torch.sin, (1,))
    name, source = sources[0]
    source = source.replace("import triton\n", "import triton, torch\ntorch.finfo(torch.float32)\n", 1)
    original(AsyncCompile(), name, source).result()
