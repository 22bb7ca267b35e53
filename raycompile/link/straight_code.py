"""Writes the forward and the backward function of an autograd node, as straight Python that calls its pieces.

Both take and return what Inductor's code for one graph would, and let go of each value after its last use.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd.runtime_wrappers import coerce_to_expected_memory_format
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch._prims_common import clone_preserve_strides
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from raycompile.cut import costs, layouts
from raycompile.cut.flow import tensors_in, value_of
from raycompile.graph.caching.donated_buffers import copy_donated
from raycompile.link.nodes import AutogradNode, Base
from raycompile.link.wiring import Call, Value
from raycompile.torch_api.traits import plain_tensors
from raycompile.torch_api.types import Boxed

_SEEDS_GENERATOR = "generator_of_seeds"


class Saved(NamedTuple):
    """The names of what forward graphs keep for backward graphs, in AOTAutograd's order."""

    checked: list[str]
    """Tensors that autograd refuses to use if they have been written to since."""

    unchecked: list[str]
    objects: list[str]
    sizes: list[str]

    @classmethod
    def of(cls, call: Call, names: Sequence[str]) -> "Saved":
        meta, left = call.metadata, list(names)
        counts = (
            meta.num_symints_saved_for_bw,
            meta.num_opaque_objects_saved_for_bw,
            meta.num_tensors_saved_with_no_vc_check,
        )
        sizes, objects, unchecked = ([left.pop() for _ in range(count or 0)][::-1] for count in counts)
        return cls(left, unchecked, objects, sizes)

    @property
    def for_backward(self) -> list[str]:
        return [*self.sizes, *self.checked, *self.unchecked, *self.objects]


class StraightCode:
    """The code calls ``forward_N`` and ``backward_N`` for the call with the number N."""

    def __init__(self, node: AutogradNode, codes: Sequence[Boxed], uses_cuda_graphs: bool) -> None:
        """``codes`` has the forward code of each of the graph's calls."""
        self._codes = codes
        self._node, self._uses_cuda_graphs = node, uses_cuda_graphs
        made = (value for call in node.calls for value in call.outputs)
        named: list[Value | Base] = [*node.inputs, *made, *node.bases]
        self._names = {it: f"v{n}" for n, it in enumerate(named)}
        self._saved_by: dict[Call, Saved] = {}
        self._saved_inputs: dict[tuple[Value, object], str] = {}
        self._generators = {
            call: [f"generator{call.number}_{n}" for n in range(call.metadata.num_graphsafe_rng_states)]
            for call in node.calls
        }

        self._seeds = {call: call.facts.seeds for call in node.calls if call.facts.seeds is not None}

        self.constants: dict[str, Any] = {**_FUNCTIONS}
        """What the code refers to by name."""

        self.saved = Saved([], [], [], [])
        self.gets_gradient: set[Value] = set()
        self.forward = _function("forward", self._forward())
        self.backward = _function("backward", self._backward()) if node.trains else ""

    @property
    def generators(self) -> list[str]:
        """Checkpointed random operators draw from these, which AOTAutograd passes after all other inputs."""
        names = {call: list(own) for call, own in self._generators.items()}
        for call, seeds in itertools.islice(self._seeds.items(), 1):
            if seeds.generator is not None:
                names[call].insert(seeds.generator, _SEEDS_GENERATOR)
        return [name for own in names.values() for name in own]

    @property
    def generator_device(self) -> torch.device | None:
        """AOTAutograd gives generators only to graphs on one GPU."""
        tensors = (it for value in self._node.inputs for it in tensors_in(value_of(value.node)))
        devices = (it.device for it in (*self._seeds.values(), *tensors))
        return next((it for it in devices if it.type == "cuda" and self.generators), None)

    @property
    def saved_graph_inputs(self) -> set[str]:
        inputs = set(self._node.inputs)
        return {name for (value, _), name in self._saved_inputs.items() if value in inputs}

    def _forward(self) -> Iterable[str]:
        node, names = self._node, self._names
        yield from _take([*map(names.get, node.inputs), *self.generators])
        seeds = self._seeds
        seeds_before = dict(
            zip(seeds, itertools.accumulate((it.count for it in seeds.values()), initial=0), strict=False)
        )
        last_reader = {value: call for call in node.calls for value in call.inputs}
        for call in node.calls:
            arguments = [*map(names.get, call.inputs), *self._generators[call]]
            if call in seeds:
                if not (start := seeds_before[call]):
                    total, device = sum(it.count for it in seeds.values()), self._constant(seeds[call].device)
                    generator = None if seeds[call].generator is None else _SEEDS_GENERATOR
                    yield f"seeds = draw_seeds({total}, {device}, {generator})"
                arguments.append(f"seeds[{start}:{start + seeds[call].count}]")
            yield f"arguments = {_list(arguments)}"
            dead = (it for it in call.inputs if last_reader[it] is call and it.maker in node.calls)
            yield from _drop(names[it] for it in dead if it not in node.outputs)
            kept = self._keep(call)
            results = [*map(names.get, call.outputs), *map(names.get, Base.all_of(call)), *kept]
            yield f"{_list(results)} = forward_{call.number}(arguments)"
            yield from ["del unused"] if "unused" in kept else ()
            yield from self._copy_what_may_be_overwritten(call, kept)
            yield from (line for value in call.outputs if value.readers for line in self._lay_out(value))
        results = [*map(names.get, node.outputs), *map(names.get, node.bases), *itertools.chain(*self.saved)]
        yield f"return {_list(results)}"

    def _keep(self, call: Call) -> list[str]:
        """Names for what the call saves. A value that several calls save, such as a mask, is kept once."""
        inputs = [None if it is None else call.inputs[it] for it in call.facts.saved_inputs]
        new = [f"saved{call.number}_{n}" for n in range(len(inputs))]
        names, may_share = list(new), len(Saved.of(call, new).checked)
        # Around a convolution, Inductor saves a channels-last copy in place of the input itself.
        strides = getattr(self._codes[call.number], "output_strides", None) or [None] * len(new)
        for position, value in enumerate(inputs[:may_share]):
            # A CUDA graph saves its own copy of an input.
            if value is not None and not value.writers and not self._uses_cuda_graphs:
                names[position] = self._saved_inputs.setdefault(
                    (value, strides[position - len(new)]), new[position]
                )
        self._saved_by[call] = Saved.of(call, names)
        for known, own in zip(self.saved, self._saved_by[call], strict=True):
            known += (name for name in own if name in new)
        return [name if name in new else "unused" for name in names]

    def _copy_what_may_be_overwritten(self, call: Call, kept: list[str]) -> Iterable[str]:
        """Inductor may give an input itself for what the program has as a copy, such as ``x * 1``.

        It cannot know that another piece writes to that input.
        """
        written = [it for it in call.inputs if it.writers]
        by_others = [it for it in written if it.writers != [call]]
        tensors = [it for it in call.outputs if isinstance(value_of(it.node), torch.Tensor)]
        # A later piece may save a value, and the next step's write would then change that.
        crossing = [it for it in tensors if it.readers and self._node.trains]
        results = [it for it in tensors if it.info.base_idx is None and it not in crossing]
        saved = self._saved_by[call]
        saved_tensors = [it for it in (*saved.checked, *saved.unchecked) if it in kept]
        could_hold = [it for it in written if any(_could_be_view(value, it) for value in crossing)]
        for inputs, names in (
            (could_hold, map(self._names.get, crossing)),
            (by_others, [*map(self._names.get, results), *saved_tensors]),
        ):
            if inputs and (listed := _list(names)) != "[]":
                yield f"{listed} = apart_from({_list(map(self._names.get, inputs))}, {listed})"

    def _lay_out(self, value: Value) -> Iterable[str]:
        """Inductor nearly always gives the strides that the next piece expects, but does not promise to."""
        assert value.maker is not None
        name, example = self._names[value], value_of(value.node)
        if not isinstance(example, torch.Tensor):
            return
        if value.position in value.maker.segment.linking.image_outputs:
            yield f"{name} = {name}.contiguous(memory_format=channels_last)"
        elif (layout := layouts.crossing_layout(example)).is_contiguous:
            yield f"{name} = {name}.contiguous()"
        else:
            yield f"{name} = in_layout({name}, {layout.order}, {layout.broadcast})"

    def _backward(self) -> Iterable[str]:
        node = self._node
        gradient = {value: f"d{name}" for value, name in self._names.items()}
        given: list[Value | Base] = [*(it for it in node.outputs if it.takes_tangent), *node.bases]
        yield from _take([*self.saved.for_backward, *map(gradient.get, given), *self.generators])
        yield "is_retained = keeps_graph()"
        calls = [call for call in reversed(node.calls) if call.trains]
        last_user = {name: call for call in calls for name in self._saved_by[call].for_backward}
        known = set(given)
        for call in calls:
            tangents = [it for it in call.outputs if it.takes_tangent]
            for value in (it for it in tangents if it in self.gets_gradient):
                yield from self._lay_out_tangent(value, gradient[value])
            saved = self._saved_by[call].for_backward
            taken = [*(gradient[it] for it in tangents), *(gradient[it] for it in Base.all_of(call))]
            yield f"arguments = {_list([*saved, *taken, *self._generators[call]])}"
            yield from _drop([*(name for name in saved if last_user[name] is call), *taken])
            if donated := call.metadata.bw_donated_idxs:
                yield f"if is_retained: copy_donated(arguments, {donated})"
            reached = [it for it, gets in zip(call.inputs, call.facts.gets_gradient, strict=True) if gets]
            targets = (
                "_" if it not in reached else f"more_{gradient[it]}" if it in known else gradient[it]
                for it in call.inputs
            )
            yield f"{_list(targets)} = backward_{call.number}(arguments)"
            for name in (gradient[it] for it in reached if it in known):
                yield f"{name} = add({name}, more_{name}); del more_{name}"
            known.update(reached)
            self.gets_gradient.update(reached)
        yield f"return {_list(gradient[it] if it in known else 'None' for it in node.inputs)}"

    def _lay_out_tangent(self, value: Value, name: str) -> Iterable[str]:
        """A piece with tensor subclasses sees to that itself."""
        assert value.maker is not None
        expected = value.maker.metadata.subclass_tangent_meta[value.tangent_number]
        if value.maker.entry.maybe_subclass_meta is not None or not isinstance(expected, PlainTensorMeta):
            return
        layout = expected.memory_format
        if layout.memory_format is not None:
            yield f"{name} = contiguous({name}, memory_format={self._constant(layout.memory_format)})"
        else:
            yield f"{name} = restrided({name}, {self._constant(layout)})"

    def _constant(self, value: object) -> str:
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name


def _could_be_view(value: Value, of: Value) -> bool:
    """Not if it is too large. That spares each step a look at every batch norm's statistics."""
    tensor, base = value_of(value.node), value_of(of.node)
    if any(is_traceable_wrapper_subclass(it) or it._has_symbolic_sizes_strides for it in (tensor, base)):
        return True
    return bool(costs.bytes_of(tensor) <= base.untyped_storage().nbytes())


def _list(names: Iterable[str | None]) -> str:
    return f"[{', '.join(map(str, names))}]"


def _take(names: Sequence[str | None]) -> list[str]:
    return [f"{_list(names)} = arguments", "arguments.clear()"]


def _drop(names: Iterable[str]) -> list[str]:
    return [f"del {listed}"] if (listed := ", ".join(dict.fromkeys(names))) else []


def _function(name: str, lines: Iterable[str]) -> str:
    return "\n    ".join([f"def {name}(arguments):", *lines]) + "\n"


def _draw_seeds(count: int, device: torch.device, generator: torch.Generator | None) -> torch.Tensor:
    """The very call that Inductor's code makes for a whole graph."""
    limits = torch.iinfo(torch.int64)
    return torch.randint(
        limits.min, limits.max, [count], generator=generator, dtype=torch.int64, device=device
    )


def _apart_from(written: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each of ``tensors``, or a copy of it if it shares memory with one that is written."""
    memory = {part.untyped_storage()._cdata for it in written for part in plain_tensors(it)}
    shared = (any(part.untyped_storage()._cdata in memory for part in plain_tensors(it)) for it in tensors)
    return [_copy(it) if is_shared else it for it, is_shared in zip(tensors, shared, strict=True)]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, which the code that reads it is compiled for."""
    return tensor.clone() if is_traceable_wrapper_subclass(tensor) else clone_preserve_strides(tensor)


_FUNCTIONS: dict[str, Callable[..., object] | torch.memory_format] = {
    "add": torch.add,
    "apart_from": _apart_from,
    "channels_last": torch.channels_last,
    "contiguous": torch.Tensor.contiguous,
    "copy_donated": copy_donated,
    "draw_seeds": _draw_seeds,
    "in_layout": layouts.in_layout,
    "keeps_graph": torch._C._autograd._get_current_graph_task_keep_graph,
    "restrided": coerce_to_expected_memory_format,
}
