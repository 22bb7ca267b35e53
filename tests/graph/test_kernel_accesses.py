"""What a user's Triton kernel writes to is found once for each form of its call."""

import pytest
import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.graph import GraphLowering

from tests.support import fake_gpu
from tests.support.checks import assert_same_code

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def fill_one(first, second, IS_FIRST: tl.constexpr):
    if IS_FIRST:
        tl.store(first + tl.arange(0, 16), 1.0)
    else:
        tl.store(second + tl.arange(0, 16), 2.0)


def model(x):
    for layer in range(8):
        first, second = x.sin(), x.cos()
        fill_one[(1,)](first, second, IS_FIRST=layer % 2 == 0)
        x = first * second
    return x


@pytest.mark.usefixtures("fake_h100", "on_cluster")
def test_the_code_is_stocks_although_a_constant_decides_what_is_written(empty_caches, monkeypatch):
    generate, found = triton_kernel_wrap.generate_ttir, {}
    for backend, how in {"inductor": {"compile_threads": 1}, "raycompile": {}}.items():
        empty_caches()
        found[backend] = modules, analyses = [], []
        monkeypatch.setattr(GraphLowering, "save_output_code", modules.append)
        monkeypatch.setattr(
            triton_kernel_wrap, "generate_ttir", lambda *it, log=analyses: log.append(it) or generate(*it)
        )
        with torch._inductor.config.patch(how):
            fake_gpu.compile_only(model, (32,), backend=backend)
    assert_same_code(found["raycompile"][0], found["inductor"][0])
    assert len(found["raycompile"][1]) * 4 <= len(found["inductor"][1]) > 0
