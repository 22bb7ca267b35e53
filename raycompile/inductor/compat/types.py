"""Names for the private objects of torch and Triton that hooks pass around.

Their classes differ between versions, or are slow to import, so the type checker knows nothing of them.
"""

from typing import Any, TypeAlias

TritonConfig: TypeAlias = Any
"""A ``triton.Config``: block sizes, warps and stages."""

ChoiceCaller: TypeAlias = Any
"""One candidate for a GEMM or another template, in Inductor's ``select_algorithm``."""

StockWrapper: TypeAlias = Any
"""What ``torch.compile`` makes for ``backend="inductor"``. Its ``config`` has the mode and the options."""
