"""Says why the store lacked a graph, and raises for ``on_miss="raise"``.

Graphs with the same sequence of operators are a *family*. For each, the store has one more entry, which
describes the members stored last. The reasons are what differs from the nearest of them.
"""

import json
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._guards import TracingContext

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.store_client import StoreClient
from raycompile.errors import RaycompileError
from raycompile.graph.caching import keys
from raycompile.report.counters import counters
from raycompile.system import digests
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import all_nodes, all_steps

_MOST_MEMBERS = 16
_CONFIG = "config:"

# The reasons for the latest miss of each graph that is being compiled. Its other entries will miss too.
_explained: weakref.WeakKeyDictionary[TracingContext, list[str]] = weakref.WeakKeyDictionary()


class Description(NamedTuple):
    family: str

    parts: dict[str, str]
    """For each reason that a miss could have: a digest. Options with their default value are left out."""

    def stored_members(self, store: StoreClient) -> list[dict[str, str]]:
        return json.loads(store.fetch("graphs", self.family) or "[]")  # type: ignore[no-any-return]

    def save(self, store: StoreClient) -> None:
        """Of two processes that do this at once, one may be forgotten. That costs only an explanation."""
        others = [it for it in self.stored_members(store) if it != self.parts]
        store.put(
            "graphs", self.family, json.dumps([self.parts, *others][:_MOST_MEMBERS]).encode(), replace=True
        )


def describe(compilation: Compilation) -> Description:
    """The graph whose key has just been made."""
    graph, parts = keys.latest_parts(compilation)
    steps = list(all_steps(graph))
    inputs = (node for node in all_nodes(graph) if node.op == "placeholder")
    examples = (node.meta.get("example_value", node.meta.get("val")) for node in inputs)
    tensors = [it for it in examples if isinstance(it, torch.Tensor)]
    parts |= {
        "namespace": compilation.settings.namespace_or_user,
        "shape": [(it.shape, it.layout == torch.strided and it.stride()) for it in tensors],
        "dtype": [it.dtype for it in tensors],
        "requires_grad": torch.is_grad_enabled() and [it.requires_grad for it in tensors],
        "gpu": (parts["gpu"], [it.device for it in tensors]),
        "constant": [torch.fx.map_arg((it.args, it.kwargs), lambda _: None) for it in steps],
    }
    for module in (torch._inductor.config, torch._functorch.config):
        options = module.save_config_portable()
        changed = (it for it in options if it in module._config and options[it] != module._config[it].default)
        parts |= {_CONFIG + it: options[it] for it in changed if not callable(options[it])}
    family = ("family", [getattr(it.target, "__name__", str(it.target)) for it in steps])
    return Description(digests.short(family), {name: digests.short(it)[:12] for name, it in parts.items()})


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> set[str]:
    return {name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)}


def _causes(found: set[str]) -> list[str]:
    """The differences, less those that only follow from another."""
    if "torch_build" in found:
        found &= {"torch_build", "namespace", "gpu", "shape", "dtype"}
    if "shape" in found:
        found.discard("constant")
    if "registered_code" in found or "gpu" in found:
        found.discard("operators_or_rank")
    return sorted(found)


def explain(compilation: Compilation, description: Description, has_other_guards: bool) -> list[str]:
    if has_other_guards:
        return ["shape"]
    if compilation.store.is_skipped_for_now:
        return ["store_not_ready"]
    options = [_differences(description.parts, it) for it in description.stored_members(compilation.store)]
    return _causes(min(options, key=len, default={"never_seen"})) or ["evicted"]


def known() -> list[str] | None:
    """The reasons, if an earlier entry of the graph that is being compiled has missed."""
    tracing = TracingContext.try_get()
    return None if tracing is None else _explained.get(tracing)


def note(reasons: list[str], is_repeat: bool = False) -> None:
    for reason in () if is_repeat else reasons:
        counters.add_miss(reason)
    if (tracing := TracingContext.try_get()) is not None:
        _explained[tracing] = reasons


def _generate(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """The error waits until code is to be generated, since torch never saves a graph that needs none."""
    if (compilation := context.current()) is not None and compilation.settings.on_miss == "raise":
        reasons = ", ".join(known() or ["the store or a graph cache is not used for it"])
        raise RaycompileError(
            f'on_miss is "raise", and the store lacks this graph. The reason: {reasons}. '
            'To fill the store, run the program once with on_miss="compile".'
        )
    return original(*args, **kwargs)


HOOKS = [Hook("torch._inductor.compile_fx:fx_codegen_and_compile", ("gm", "example_inputs"), _generate)]
