"""A module of the user's, which no worker can import."""

import triton
import triton.language as tl

SCALE = tl.constexpr(3)
exp = tl.exp


@triton.jit
def scaled(x, factor: tl.constexpr = SCALE):
    return exp(x) * factor * SCALE


@triton.constexpr_function
def twice(n):
    return 2 * n
