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
from raycompile.report import graph_rows
from raycompile.report.counters import MISS, counters
from raycompile.system import digests
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import all_nodes, all_steps

_MOST_MEMBERS = 16
_MOST_SHAPES = 32
_CONFIG = "config:"

# The reasons for the latest miss of each graph that is being compiled. Its other entries will miss too.
_explained: weakref.WeakKeyDictionary[TracingContext, list[str]] = weakref.WeakKeyDictionary()


class Description(NamedTuple):
    family: str

    parts: dict[str, str]
    """For each reason that a miss could have: a digest. Options with their default value are left out."""

    sizes: list[list[str]]
    """The shapes of its first inputs that are no weights, to tell the user how another graph's differ."""

    def stored_members(self, store: StoreClient) -> list[dict[str, str]]:
        return json.loads(store.fetch("graphs", self.family) or "[]")  # type: ignore[no-any-return]

    def save(self, store: StoreClient) -> None:
        """Of two processes that do this at once, one may be forgotten. That costs only an explanation."""
        others = [it for it in self.stored_members(store) if it != self.parts]
        store.put(
            "graphs", self.family, json.dumps([self.parts, *others][:_MOST_MEMBERS]).encode(), replace=True
        )
        store.put("notes", self.family + self.parts["shape"], json.dumps({"sizes": self.sizes}).encode())

    def how_sizes_differ(self, store: StoreClient, member: dict[str, str]) -> str | None:
        stored = json.loads(store.fetch("notes", self.family + member["shape"]) or "{}").get("sizes", ())
        for ours, theirs in zip(self.sizes, stored, strict=False):
            if ours != theirs:
                return f"An input has the shape {' x '.join(ours)}, and the store has {' x '.join(theirs)}."
        return None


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
        options.pop("unlift_effect_tokens", None)  # compile_fx turns it on, for a part of each compile.
        changed = (it for it in options if it in module._config and options[it] != module._config[it].default)
        parts |= {_CONFIG + it: options[it] for it in changed if not callable(options[it])}
    family = ("family", [getattr(it.target, "__name__", str(it.target)) for it in steps])
    data = (it for it in tensors if not isinstance(it, torch.nn.Parameter))
    sizes = [[str(n) if isinstance(n, int) else "any" for n in it.shape] for it in data][:_MOST_SHAPES]
    return Description(
        digests.short(family), {name: digests.short(it)[:12] for name, it in parts.items()}, sizes
    )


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


def explain(
    compilation: Compilation, name: str, description: Description, has_other_guards: bool
) -> list[str]:
    """Call this just after the entry ``name`` was fetched."""
    store = compilation.store
    if has_other_guards:
        graph_rows.explain("shape", "The stored graph is for a range of sizes, and these are outside it.")
        return ["shape"]
    if store.is_skipped_for_now:
        return ["store_not_ready"]
    if store.has_failed:
        return ["store_unavailable"]
    if not (members := description.stored_members(store)):
        return ["never_seen"]
    nearest = min(members, key=lambda it: len(_differences(description.parts, it)))
    causes = _causes(_differences(description.parts, nearest))
    if "shape" in causes and (sentence := description.how_sizes_differ(store, nearest)):
        graph_rows.explain("shape", sentence)
    return causes or ["undescribed" if store.fetch("notes", name) is None else "evicted"]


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
        sentences = "".join(f"{graph_rows.sentence(MISS + it)} " for it in known() or ())
        raise RaycompileError(
            f'on_miss is "raise", and the store lacks this graph. The reason: {reasons}. {sentences}'
            'To fill the store, run the program once with on_miss="compile".'
        )
    graph_rows.note_source(graph_rows.HERE)
    return original(*args, **kwargs)


HOOKS = [Hook("torch._inductor.compile_fx:fx_codegen_and_compile", ("gm", "example_inputs"), _generate)]
