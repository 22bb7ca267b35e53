"""One timing on a GPU, as plain data."""

import enum
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """The GPU of the process that asks for timings."""

    model: str

    name: str
    """What to put in ``CUDA_VISIBLE_DEVICES`` on the asker's node. Empty if it cannot be borrowed."""


class Method(enum.Enum):
    """What a trial does."""

    INIT_GPU = enum.auto()
    """Time nothing, but have a CUDA context ready."""

    RELEASE_GPU = enum.auto()
    """Time nothing, and give back all the GPU's memory."""

    REQUEST = enum.auto()
    """One of Inductor's benchmark requests: a template, or a call of ATen."""

    CONFIG = enum.auto()
    """A kernel in one config, on the inputs of its ``get_args``."""

    FUSION = enum.auto()
    """A kernel in one config, timed the way that Inductor's scheduler times a fusion."""


@dataclass(frozen=True)
class Trial:
    """One task for a tuning actor, usually to time a candidate."""

    method: Method

    source: str = ""
    """The kernel's module, for GPU 0."""

    function: str = ""

    subject: bytes = b""
    """The request or the config, in a cloudpickle."""

    conditions: bytes = b""
    """The asker's precision flags and benchmark settings, in a pickle."""

    entry: str = ""
    """The kernel's folder in the asker's Triton cache."""

    binary: bytes = b""
    """An archive of that folder, which the sidecar adds."""

    @property
    def sources(self) -> dict[str, str]:
        return {f"{self.function}.py": self.source}


@dataclass(frozen=True)
class Timing:
    """The result of a trial."""

    ms: float

    was_disturbed: bool = False
    """Something else was using the GPU."""

    launch_ms: float = 0.0
    """How long a call of ATen keeps the host busy."""

    derived: bytes = b""
    """A config that Inductor adds on seeing how many registers this one takes, in a cloudpickle."""
