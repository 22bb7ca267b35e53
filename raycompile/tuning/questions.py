"""The timings that a graph actor can ask of the process whose graph it compiles. Each is plain data."""

from typing import Any, NamedTuple

import torch


class Option(NamedTuple):
    """One candidate of a Choice."""

    name: str
    request: Any
    """Inductor's request to time it, or a SubgraphRequest. A module that it names is on the actor."""
    source: str
    """Of that module."""


class SubgraphRequest(NamedTuple):
    """For a candidate that is a graph of several kernels, such as a matmul that is split along K."""

    input_tensor_meta: list[Any]
    output_tensor_meta: Any
    sizes: list[int]
    """Symbolic ones, which its ``call`` takes first."""
    kernel_sources: dict[str, tuple[str, str]]
    """From torch 2.16 on, a module is loaded with the name and the source of each of its Triton kernels."""


class Choice(NamedTuple):
    """Answered with the milliseconds of each option."""

    operator: str
    options: list[Option]
    given: dict[str, torch.Tensor]
    """By name, on the CPU: the inputs that random numbers will not do for, such as a block mask."""


class Fusion(NamedTuple):
    """Answered with the milliseconds of a kernel that the scheduler has made to be timed."""

    source: str
    spills_allowed: int


class Padding(NamedTuple):
    """Answered with whether to pad."""

    matmul: str
    """As ``padding.describe`` gives it."""


Question = Choice | Fusion | Padding
