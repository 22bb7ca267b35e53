"""Which operators a helper can lower as the driver would."""

import operator
from typing import Any

from torch._inductor import lowering

_STANDARD = ("aten", "prims")


def is_standard(target: Any) -> bool:
    """A convolution's strides depend on cuDNN or oneDNN, which torch's C++ asks behind Inductor's back.

    An operator that has no lowering gets one that depends on the first graph to use it.
    """
    if getattr(target, "namespace", None) in _STANDARD:
        return target in lowering.lowerings and "convolution" not in target.name()
    return target is operator.getitem
