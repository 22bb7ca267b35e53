"""What codegen asks about GPUs. The helper sees none, so it can never take their memory.

This imports nothing of Inductor, which keeps references to these functions from its own import on.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch

unanswered: list[str] = []
"""Inductor swallows some errors and goes on with a default, so its code may then differ."""


class Gpus(NamedTuple):
    properties: list[SimpleNamespace]
    current: int
    target: Any

    @classmethod
    def here(cls) -> "Gpus":
        from triton.runtime import driver

        properties = [_plain(torch.cuda.get_device_properties(it)) for it in range(torch.cuda.device_count())]
        return cls(properties, torch.cuda.current_device(), driver.active.get_current_target())

    def fake_cuda(self) -> None:
        from triton.runtime import driver

        def properties(device: Any = None) -> Any:
            return self.properties[torch.cuda._get_device_index(device, optional=True)]

        answers = {
            "is_available": True,
            "device_count": len(self.properties),
            "current_device": self.current,
            "get_rng_state": torch.zeros(0),
            "set_rng_state": None,
            "_exchange_device": -1,
            "_maybe_exchange_device": -1,
        }
        for name, answer in answers.items():
            setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        vars(torch.cuda).update(get_device_properties=properties, _lazy_init=lambda: refuse("CUDA itself"))
        vars(torch._subclasses.fake_tensor).update(init_gpu_context=lambda _: None)
        torch._subclasses.FakeTensorMode.avoid_device_init = True
        driver.set_active(_Driver(get_current_target=lambda: self.target))


class _Driver(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"Triton's {name}")


def refuse(what: str) -> NoReturn:
    unanswered.append(what)
    raise LookupError(f"only the driver has {what}")


def _plain(properties: Any) -> SimpleNamespace:
    values = {name: getattr(properties, name) for name in dir(properties) if not name.startswith("_")}
    return SimpleNamespace(**{name: it for name, it in values.items() if isinstance(it, (int, float, str))})
