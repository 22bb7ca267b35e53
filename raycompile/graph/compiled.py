"""A compiled piece, as a value, and the autograd function around code."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raycompile.torch_api.types import AutogradEntry, Boxed, Compiled


@dataclass(frozen=True)
class CompiledPiece:
    """It has no autograd function of its own. Its guards are already among Dynamo's."""

    entry: AutogradEntry
    """AOTAutograd's metadata."""

    aot_config: Any
    forward: Boxed

    await_backward: Callable[[], Boxed] | None
    """Returns the backward graph's code, once that has come. None for a graph that needs no gradient."""

    def as_function(self) -> Compiled:
        """With AOTAutograd's own runtime around the code: one autograd node, as stock would make."""
        entry = copy.copy(self.entry)
        entry.guards_expr = None
        entry.compiled_fw = _loaded(entry.compiled_fw, self.forward)
        if self.await_backward is not None:
            backward = torch._dynamo.disable(on_first_call(self.await_backward))
            entry.compiled_bw = _loaded(entry.compiled_bw, backward)
        boxed = entry.wrap_post_compile([], self.aot_config, {})

        def run(*inputs: object) -> Sequence[object]:
            return boxed(list(inputs))  # type: ignore[no-any-return]

        return run


def on_first_call(await_code: Callable[[], Boxed]) -> Boxed:
    code: Boxed | None = None

    def run(inputs: list[Any]) -> Sequence[Any]:
        nonlocal code
        if code is None:
            code = await_code()
        return code(inputs)

    return run


def _loaded(loadable: Any, code: Boxed) -> Any:
    """An entry has an object for each graph, which would load its code from Inductor's cache."""
    vars(code)["_boxed_call"] = True
    loaded = copy.copy(loadable)
    vars(loaded).update(load=lambda _inputs: code, post_compile=lambda code, _config: code)
    return loaded
