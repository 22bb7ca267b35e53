"""What the compiler asks about a GPU, as read in the driver and as answered on a graph actor.

This imports nothing of Inductor, which keeps references to these functions from its own import on.
``workers/cuda_stub.py`` answers the same questions for torch's C++.
"""

import json
from types import SimpleNamespace
from typing import NamedTuple, NoReturn

import torch

from raycompile.workers import cuda_stub

_OF_ONE_CARD = ("uuid", "pci_")

STAND_IN = 15
"""The index that a job gives to the asker's GPU: see ``gpu_index.py``. torch's C++ allows none higher."""

refused: list[str] = []
"""What this actor could not answer. Inductor swallows some errors and goes on with a default."""


def refuse(what: str) -> NoReturn:
    refused.append(what)
    raise LookupError(f"only the asker has {what}")


def model_of(index: int) -> str:
    """torch's properties of a GPU, in JSON. They are the same for every card of that model."""
    properties = torch.cuda.get_device_properties(index)
    values = {
        it: getattr(properties, it) for it in dir(properties) if not it.startswith(("_", *_OF_ONE_CARD))
    }
    return json.dumps({name: it for name, it in values.items() if isinstance(it, (int, float, str))})


class Gpu(NamedTuple):
    """The asker's current GPU, under the index that its job gives it. ``model_of`` has the other facts."""

    number: int
    visible: int
    for_cuda: bytes
    for_triton: dict[str, int]

    @classmethod
    def here(cls, as_stand_in: bool) -> "Gpu":
        from triton.runtime import driver

        index = torch.cuda.current_device()
        for_triton = driver.active.utils.get_device_properties(index)
        number, visible = (STAND_IN, STAND_IN + 1) if as_stand_in else (index, torch.cuda.device_count())
        return cls(number, visible, cuda_stub.read_properties(index), for_triton)


class FakeCuda:
    """Makes ``torch.cuda`` and Triton's driver answer for the asker's GPU, in this process, for good."""

    def __init__(self, model: str, stub: cuda_stub.CudaStub) -> None:
        from triton.backends.compiler import GPUTarget
        from triton.runtime import driver

        self._stub, self._gpu = stub, Gpu(STAND_IN, STAND_IN + 1, b"", {})
        properties = SimpleNamespace(**json.loads(model))
        answers = {
            "is_available": True,
            "is_initialized": True,  # Or else a fake tensor takes "cuda" for the index 0.
            "get_device_properties": properties,
            "get_rng_state": torch.zeros(0),
            "set_rng_state": None,
            "_lazy_init": None,
            "_exchange_device": -1,
            "_maybe_exchange_device": -1,
        }
        for name, answer in answers.items():
            setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        vars(torch.cuda).update(
            current_device=lambda: self._gpu.number,
            device_count=lambda: self._gpu.visible,
            default_generators=Generators(),
        )
        vars(torch._subclasses.fake_tensor).update(init_gpu_context=self._check_device)
        vars(torch._utils_internal).update(
            max_clock_rate=lambda *_: self._gpu.for_triton["sm_clock_rate"] / 1e3
        )
        target = GPUTarget("cuda", 10 * properties.major + properties.minor, properties.warp_size)
        driver.set_active(
            _TritonDriver(
                get_current_target=lambda: target,
                get_current_device=torch.cuda.current_device,
                get_device_interface=lambda: torch.cuda,
                utils=_TritonDriver(get_device_properties=lambda _: self._gpu.for_triton),
            )
        )

    def become(self, gpu: Gpu) -> None:
        if gpu.number != self._gpu.number:
            torch._subclasses.FakeTensorMode.cache_clear()  # It remembers which GPU "cuda" was.
        self._gpu = gpu
        self._stub.describe(gpu.for_cuda, gpu.number)

    def _check_device(self, device: torch.device) -> None:
        """Called for each new fake tensor.

        Another index may be the asker's real one. A move to it would copy here, but not for the asker.
        """
        if device.index not in (None, self._gpu.number):
            refuse(f"the GPU {device}")


class Generators:
    """A checkpointed block with attention or dropout takes generators. Tracing draws nothing from them."""

    def __getitem__(self, index: int) -> torch.Generator:
        return torch.Generator(f"cuda:{index}")


class _TritonDriver(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"Triton's {name}")
