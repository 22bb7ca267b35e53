"""Conditions on dynamic sizes that come with a graph's code, after Dynamo has made its own guards."""

import contextlib
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import ShapeEnvSource
from torch._guards import Guard, TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP


class LateGuards:
    """Make it within the backend's call. Dynamo then traces again for sizes that the code does not fit."""

    def __init__(self, graph: GraphModule, inputs: Sequence[object]) -> None:
        self._places = [index for index, it in enumerate(inputs) if isinstance(it, torch.SymInt)]
        self._sizes = [inputs[index] for index in self._places]
        self._shapes = TracingContext.get().fake_mode.shape_env
        self._known = len(self._shapes.guards)
        self._condition: CodeType | None = None
        if self._places:
            placeholders = graph.graph.find_nodes(op="placeholder")
            self._tell_dynamo([placeholders[index]._dynamo_source.name for index in self._places])

    @contextlib.contextmanager
    def collected(self) -> Iterator[None]:
        """Whatever is assumed of the sizes within the block becomes the condition."""
        was_frozen, self._shapes.frozen = self._shapes.frozen, False
        try:
            yield
        finally:
            self._shapes.frozen = was_frozen

    def settle(self) -> None:
        """Call this once the code is loaded."""
        late = self._shapes.guards[self._known :]
        if late and (code := self._shapes.produce_guards_expression(self._sizes, guards=late)):
            self._condition = compile(code, "<late guards>", "eval")

    def fit(self, inputs: Sequence[object]) -> bool:
        return self._condition is None or self._fit_sizes(*(inputs[index] for index in self._places))

    def _fit_sizes(self, *sizes: object) -> bool:
        assert self._condition is not None
        return bool(eval(self._condition, SYMPY_INTERP, {"L": {f"t{n}": it for n, it in enumerate(sizes)}}))

    def _tell_dynamo(self, sources: list[str]) -> None:
        names = {"___any_sizes": lambda: self._condition is None, "___fit": self._fit_sizes}
        code = f"___any_sizes() or ___fit({', '.join(sources)})"
        why = "the sizes do not fit the code that was compiled in the background"

        def add(builder: Any, _guard: Guard) -> None:
            builder.add_python_lambda_leaf_guard_to_root([f"({code})"], [why], _get_closure_vars() | names)

        install_guard(Guard(ShapeEnvSource(), add))
