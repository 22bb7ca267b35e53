"""Which code a call must run, if checkpointing will repeat that call or is repeating it.

Both runs must use the same code, or they would save other tensors and draw other random numbers.
"""

import inspect
import weakref
from typing import Any

import torch
from torch._C import _autograd

Choices = dict[object, bool]
"""For each of Dynamo's frames that ran within one checkpoint: whether it ran compiled."""

_by_checkpoint: weakref.WeakKeyDictionary[object, Choices] = weakref.WeakKeyDictionary()

replayed_frames: set[object] = set()
"""Dynamo's frames whose calls the user's own code may repeat. None of their graphs runs eagerly."""


def current() -> tuple[Choices, bool] | None:
    """The choices of the checkpoint that this call is in, and whether it is being repeated.

    None outside ``torch.utils.checkpoint(use_reentrant=False)``.
    """
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    held = _closure(inspect.unwrap(hooks[0]))
    is_repeated = "target_frame_ref" in held
    checkpoint = held["target_frame_ref"]() if is_repeated else held.get("frame")
    return None if checkpoint is None else (_by_checkpoint.setdefault(checkpoint, {}), is_repeated)


def may_be_repeated_unseen() -> bool:
    """Under reentrant or nested checkpointing, or another library's, we could not recognise the repeat."""
    if (hooks := _autograd._top_saved_tensors_default_hooks(True)) is None:
        return _is_in_autograd_function() or torch._C._current_graph_task_id() != -1
    if current() is None or _is_in_autograd_function() or torch._C._current_graph_task_id() != -1:
        return True
    _autograd._pop_saved_tensors_default_hooks()
    try:
        return _autograd._top_saved_tensors_default_hooks(True) is not None
    finally:
        _autograd._push_saved_tensors_default_hooks(*hooks)


def _is_in_autograd_function() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
