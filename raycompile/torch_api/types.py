"""Names for the private objects of torch and Triton that hooks pass around.

Their classes differ between versions, or are slow to import, so the type checker knows nothing of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

TritonConfig: TypeAlias = Any
"""A ``triton.Config``: block sizes, warps and stages."""

ChoiceCaller: TypeAlias = Any
"""One candidate for a GEMM or another template, in Inductor's ``select_algorithm``."""

StockWrapper: TypeAlias = Any
"""What ``torch.compile`` makes for ``backend="inductor"``. Its ``config`` has the mode and the options."""

AutogradEntry: TypeAlias = Any
"""What AOTAutograd's cache keeps of a graph: its metadata, and the keys of its forward and backward code."""

Compiled: TypeAlias = Callable[..., Sequence[object]]
"""What a backend returns. It takes and returns what Dynamo's graph does."""

Boxed: TypeAlias = Callable[[list[Any]], Sequence[Any]]
"""Inductor's code for one ATen graph. It empties its list of arguments, to free each after its last use."""
