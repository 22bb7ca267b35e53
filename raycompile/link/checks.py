"""Reads from the traced pieces whether the program could see a cut."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta

from raycompile.cut.flow import LeaveWholeError, value_of
from raycompile.cut.layouts import layout_of
from raycompile.link.wiring import Call, Value, Wiring
from raycompile.torch_api.traits import example_sizes

log = logging.getLogger(__name__)

_OWN_TENSORS = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
VIEWS_OF_INPUTS = (OutputType.alias_of_input, OutputType.is_input)


def unsafe_cuts(wiring: Wiring) -> set[int]:
    """Raises LeaveWholeError if no merging of pieces would help."""
    for call in wiring.calls:
        if call.facts.obstacle is not None:
            raise LeaveWholeError(call.facts.obstacle)
    _check_written_inputs(wiring)
    _check_seeds(wiring)
    cuts: set[int] = set()
    for call in wiring.calls:
        for value in call.outputs:
            if (fault := next(_faults(wiring, value), None)) is not None:
                log.debug("merging the pieces around %s: %s", value.node.name, fault)
                cuts |= _cuts_crossed(wiring, call, value)
    return cuts


def _cuts_crossed(wiring: Wiring, maker: Call, value: Value) -> set[int]:
    """A value that nothing reads has been replaced by a copy, in the next call that reads its node."""
    last_read = wiring.flow.last_read.get(value.node, 0)
    last = value.readers[-1][0].segment.start if value.readers else last_read
    return {it.segment.start for it in wiring.calls if maker.segment.start < it.segment.start <= last}


def _check_written_inputs(wiring: Wiring) -> None:
    storages = wiring.flow.storages
    sharers = Counter(storage for value in wiring.inputs for storage in storages[value.node])
    for value in (it for it in wiring.inputs if it.writers):
        if any(sharers[storage] > 1 for storage in storages[value.node]):
            raise LeaveWholeError("aliased_inputs_are_mutated")
        if any(position in call.metadata.mutated_inp_runtime_indices for call, position in value.readers):
            raise LeaveWholeError("input_is_rewritten", f"autograd must see the write to {value.node.name}")


def _check_seeds(wiring: Wiring) -> None:
    """The linker draws all seeds just before the first call that needs any, which must be when stock does."""
    seeds = [call.facts.seeds for call in wiring.calls if call.facts.seeds is not None]
    if seeds and not (seeds[0].come_first and len({it.device for it in seeds}) == 1):
        raise LeaveWholeError("random_order")


def _faults(wiring: Wiring, value: Value) -> Iterator[str]:
    """What speaks against this value's leaving the call that makes it."""
    assert value.maker is not None
    example = value_of(value.node)
    if not isinstance(example, torch.Tensor):
        return
    if value.writers:
        yield "a later piece writes to it"
    if any(
        call.metadata.num_mutated_inp_runtime_indices
        for call in (value.maker, *(it for it, _ in value.readers))
    ):
        return  # That piece is merged for its write, and its outputs are not where the facts have them.
    if value.readers:
        yield from _faults_of_crossing(wiring, value, example)
    if not value.is_result:
        if not any(call.facts.is_read[position] for call, position in value.readers):
            yield "nothing reads it, so stock would not compute it"
        if value.takes_tangent and not any(call.facts.gets_gradient[it] for call, it in value.readers):
            yield "no gradient reaches it"
        if any(_is_base(value, it) for it in value.maker.outputs):
            yield "a result is a view of it"
    for call, position in value.readers:
        if any(
            it.info.output_type in VIEWS_OF_INPUTS and it.info.base_idx == position for it in call.outputs
        ):
            yield "a later piece returns a view of it"


def _faults_of_crossing(wiring: Wiring, value: Value, example: torch.Tensor) -> Iterator[str]:
    assert value.maker is not None
    if value.info.output_type not in _OWN_TENSORS:
        yield "it is a view that would take no gradient"
    if value.maker.facts.output_forms[value.position] not in (
        None,
        (tuple(example_sizes(example.shape)), example.dtype),
    ):
        yield "its shape or type is not what Dynamo found"
    storages = wiring.flow.storages
    for written in (it for it in wiring.inputs if storages[it.node] & storages[value.node]):
        if any(call.number > value.maker.number for call in written.writers):
            yield "it is a view of an input that a later piece writes to"
    for call, position in value.readers:
        if call.metadata.input_info[position].requires_grad != value.takes_tangent:
            yield "the pieces disagree on whether it needs a gradient"
        elif call.facts.gets_gradient[position] and not _is_gradient_as_expected(value, call, position):
            yield "its gradient would have to be redistributed"
        if call.facts.reads_storage and (
            position in call.segment.linking.image_inputs or not _fills_storage(example)
        ):
            yield "a later piece looks at its storage"


def _is_base(value: Value, other: Value) -> bool:
    is_view_of_output = other.info.output_type is OutputType.alias_of_intermediate_base_is_user_output
    return is_view_of_output and other.info.base_idx == value.position


def _fills_storage(tensor: torch.Tensor) -> bool:
    layout = layout_of(tensor)
    sizes = example_sizes([tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes()])
    return layout is not None and not layout.broadcast and sizes[0] == sizes[1]


def _is_gradient_as_expected(value: Value, reader: Call, position: int) -> bool:
    """A DTensor's gradient may come in other placements than its maker was traced for."""
    assert value.maker is not None
    expected = value.maker.metadata.subclass_tangent_meta[value.tangent_number]
    subclasses = reader.entry.maybe_subclass_meta
    given = subclasses.grad_input_metas[position] if subclasses else PlainTensorMeta(0)
    return _kind(given) == _kind(expected)


def _kind(tensor_meta: Any) -> object:
    if isinstance(tensor_meta, PlainTensorMeta):
        return None
    return tensor_meta.original_subclass_type, getattr(tensor_meta.meta[0], "placements", tensor_meta.meta[0])
