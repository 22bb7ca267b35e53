"""The modes that a function is called in, so that its graph can be compiled at another time or place."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

_DEVICES = ("cpu", "cuda")


class ThreadModes(NamedTuple):
    is_grad_enabled: bool
    is_inference: bool

    autocasts: tuple[tuple[torch.dtype, bool], ...]
    """For each of ``_DEVICES``: autocast's type, and whether it is on."""

    autocast_caches: bool

    @classmethod
    def capture(cls) -> "ThreadModes":
        autocasts = tuple((torch.get_autocast_dtype(it), torch.is_autocast_enabled(it)) for it in _DEVICES)
        is_inference = torch.is_inference_mode_enabled()
        return cls(torch.is_grad_enabled(), is_inference, autocasts, torch.is_autocast_cache_enabled())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.is_inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for device, (dtype, is_on) in zip(_DEVICES, self.autocasts, strict=True):
                # Also while it is off: the graph may turn it on, without naming a type.
                stack.enter_context(torch.autocast(device, dtype, is_on, self.autocast_caches))
            yield
