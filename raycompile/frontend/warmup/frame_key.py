"""A rough key for a frame, known before it is traced.

If the store has seen the same, it is likely to have the frame's graph, and no worker need be started ahead.
A wrong guess costs only the head start.
"""

import itertools
import os
from collections.abc import Mapping
from types import CodeType

import torch

_MOST_ITEMS = 32


def _model_in(arguments: Mapping[str, object]) -> torch.nn.Module | None:
    """A model's frame is often that of some wrapper."""
    owners = [arguments.get(name) for name in ("self", "fn")]
    owners += positional[:1] if type(positional := arguments.get("args")) is tuple else ()
    return next((it for it in owners if issubclass(type(it), torch.nn.Module)), None)


def describe(code: CodeType, arguments: Mapping[str, object]) -> str:
    """What to call the frame."""
    return code.co_name if (model := _model_in(arguments)) is None else type(model).__name__


def frame_key(code: CodeType, arguments: Mapping[str, object]) -> tuple[object, ...]:
    place = os.path.basename(code.co_filename), code.co_name, code.co_firstlineno
    return place, _outline(dict(arguments), depth=2), torch.is_grad_enabled()


def _outline(value: object, depth: int) -> object:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        tensor: torch.Tensor = value
        return tuple(tensor.shape), tensor.dtype, tensor.device
    if depth and type(value) in (dict, list, tuple):
        items = value.values() if isinstance(value, dict) else value
        return [_outline(item, depth - 1) for item in itertools.islice(items, _MOST_ITEMS)]  # type: ignore[call-overload]
    if issubclass(type(value), torch.nn.Module):
        parts = itertools.islice(torch.nn.Module.named_modules(value), _MOST_ITEMS)
        return type(value).__name__, [_outline(dict(vars(it)["_parameters"]), 1) for _, it in parts]
    return type(value).__name__
