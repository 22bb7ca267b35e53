"""Hooks for a graph actor, where Inductor makes a real tensor on the GPU that no generated code sees."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from raycompile.torch_api.hook import Hook


class OnCpu(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return function(*args, **kwargs)


def _fold(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Inductor works out constants such as ``zeros(n) + 1`` on real tensors of one element."""
    with OnCpu():
        return original(*args, **kwargs)


def _register_patterns(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Some patterns have ``torch.tensor(2.0)`` as an example input."""
    with mock.patch.object(FakeTensorMode, "avoid_device_init", True):
        return original(*args, **kwargs)


_PASSES = "torch._inductor.fx_passes.joint_graph:"

HOOKS = [
    Hook(_PASSES + "UniformValueConstantFolder.__init__", (), _fold),
    Hook(_PASSES + "UniformValueConstantFolder.run", (), _fold),
    Hook(_PASSES + "lazy_init", (), _register_patterns),
]
