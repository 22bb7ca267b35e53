"""The steps that change the thread's state, such as entering autocast, and what that means for a cut.

Autocast and grad mode are set again at the start of a piece. No cut falls inside any other such region.
"""

from typing import NamedTuple

import torch
from torch.fx import Node

from raycompile.cut.flow import Flow, leaves, name_of

ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD = "_enter_autocast", "_exit_autocast", "_set_grad_enabled"

_REGIONS = {
    "_vmap_increment_nesting": "_vmap_decrement_nesting",
    "_grad_increment_nesting": "_grad_decrement_nesting",
    "_jvp_increment_nesting": "_jvp_decrement_nesting",
    "_enter_dual_level": "_exit_dual_level",
    "_enter_inference_mode": "_exit_inference_mode",
}
_SET_ATTENTION = "_sdpa_kernel"

KNOWN_STEPS = {ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD, _SET_ATTENTION, *_REGIONS, *_REGIONS.values()}


class Modes(NamedTuple):
    """The state at one cut."""

    autocasts: tuple[Node, ...]
    """The steps that entered the regions which are still open, from the outermost in."""

    is_grad_enabled: bool

    can_be_restored: bool


def at_each_cut(flow: Flow) -> list[Modes]:
    """It has one item more than the graph has steps, for the graph's end."""
    autocasts: tuple[Node, ...] = ()
    is_grad_enabled, depth = torch.is_grad_enabled(), 0
    # ``sdpa_kernel`` is entered and left by the same function. The last call puts the usual back ends back.
    attention_calls = [step for step in flow.steps if name_of(step) == _SET_ATTENTION]
    usual = attention = _attention_backends(attention_calls[-1]) if attention_calls else None
    found = [Modes(autocasts, is_grad_enabled, True)]
    for step in flow.steps:
        if (name := name_of(step)) not in KNOWN_STEPS:
            found.append(found[-1])
            continue
        if name == ENTER_AUTOCAST:
            autocasts += (step,)
        elif name == EXIT_AUTOCAST:
            autocasts = tuple(it for it in autocasts if it is not step.args[0])
        elif name == SET_GRAD:
            is_grad_enabled = bool(step.args[0])
        elif name == _SET_ATTENTION:
            attention = _attention_backends(step)
        else:
            depth += 1 if name in _REGIONS else -1
        has_plain_arguments = not any(it.all_input_nodes for it in autocasts)
        found.append(
            Modes(autocasts, is_grad_enabled, not depth and attention == usual and has_plain_arguments)
        )
    return found


def _attention_backends(call: Node) -> list[object]:
    return [it.args if isinstance(it, Node) else it for it in leaves(call.args[0])]
