"""The memory layout of a tensor that crosses a cut.

The piece that reads it is compiled for the strides that Dynamo saw. The piece that makes it nearly always
gives the same, but Inductor does not promise that, so each call checks.
"""

from typing import NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


class Layout(NamedTuple):
    """It has no gaps and no overlaps, apart from dimensions that are broadcast. It holds for any sizes."""

    order: tuple[int, ...]
    """The dimensions, from the outermost in."""

    broadcast: tuple[int, ...]

    @property
    def is_contiguous(self) -> bool:
        return not self.broadcast and list(self.order) == sorted(self.order)


def layout_of(tensor: torch.Tensor) -> Layout | None:
    """None for a tensor with gaps, such as a slice. This adds no guard on a symbolic size."""
    sizes, strides = tensor.shape, tensor.stride()
    single = [dim for dim, size in enumerate(sizes) if _is(size, 1)]
    broadcast = [dim for dim, stride in enumerate(strides) if _is(stride, 0) and dim not in single]
    left = [dim for dim in range(tensor.dim()) if dim not in single + broadcast]
    order: list[int] = []
    stride = 1
    while left:
        if (inner := next((dim for dim in left if _is(strides[dim], stride)), None)) is None:
            return None
        order.insert(0, inner)
        left.remove(inner)
        stride *= sizes[inner]
    for dim in sorted(single + broadcast):  # Their place makes no difference.
        order.insert(dim, dim)
    return Layout(tuple(order), tuple(broadcast))


def _is(size: object, wanted: object) -> bool:
    if type(size) is int and type(wanted) is int:
        return size == wanted
    return bool(statically_known_true(sym_eq(size, wanted)))


def crossing_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Eager's, or for a tensor with gaps those of its clone."""
    if layout_of(tensor) is not None:
        return tensor.stride()  # type: ignore[no-any-return]
    with tensor.fake_mode:
        return torch.empty_like(tensor).stride()  # type: ignore[no-any-return]


def crossing_layout(tensor: torch.Tensor) -> Layout:
    if (layout := layout_of(tensor)) is None:
        with tensor.fake_mode:
            layout = layout_of(torch.empty_like(tensor))
    assert layout is not None
    return layout


def in_layout(tensor: torch.Tensor, order: tuple[int, ...], broadcast: tuple[int, ...]) -> torch.Tensor:
    """The tensor itself if it has that layout, or else a copy that has."""
    core = tensor
    for dim in broadcast:
        core = core.narrow(dim, 0, 1)
    core = core.permute(order)
    if core.is_contiguous() and not any(map(tensor.stride, broadcast)):
        return tensor
    return core.contiguous().permute([order.index(dim) for dim in range(len(order))]).expand(tensor.shape)
