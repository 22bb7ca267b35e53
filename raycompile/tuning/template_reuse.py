"""A hook that spares lowering from generating a GEMM's candidates again for each layer of a model.

Inductor's own cache for this misses inputs whose layout is still open, and a hit costs a third of a miss.
We let it generate the first candidate of every GEMM. If that gives a module which it gave before, then so
would the others. Those modules are only timed: the graph's kernel is generated afresh from the winner.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch._inductor import config
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from raycompile.compilation import context
from raycompile.compilation.compilation import FeatureState
from raycompile.torch_api.hook import Hook

_OF_THE_GEMM = ("input_nodes", "call_sizes", "epilogue_fn")
_OF_THE_CANDIDATE = ("num_stages", "num_warps", "num_consumer_groups", "num_buffers_warp_spec", "kwargs")

# By the module of a GEMM's first candidate: the others, each with the names of that GEMM's inputs.
_followers: "weakref.WeakKeyDictionary[ModuleType, dict[str, Any]]" = weakref.WeakKeyDictionary()

_signature = functools.cache(inspect.signature)


class _LatestGemm(FeatureState):
    first_candidate: tuple[object, Any] | None = None
    """What identifies the GEMM that is being lowered, and what Inductor generated for its first candidate."""


def _generate(original: Callable[..., Any], template: Any, *args: object, **kwargs: object) -> Any:
    compilation = context.current()
    if compilation is None or compilation.is_serial or not config.enable_caching_generated_triton_templates:
        return original(template, *args, **kwargs)
    given = _signature(original).bind(template, *args, **kwargs).arguments
    if not given["generate_with_caching"] or given["subgraphs"] or given["workspace_arg"]:
        return original(template, *args, **kwargs)

    inputs = [node.get_name() for node in given["input_nodes"]]
    gemm = (V.graph.current_node, template, inputs, given["epilogue_fn_hash"], given.get("hint_override"))
    latest = compilation.state(_LatestGemm)
    if latest.first_candidate is None or latest.first_candidate[0] != gemm:
        first = original(template, *args, **kwargs)
        latest.first_candidate = first and (gemm, first)
        return first

    first = latest.first_candidate[1]
    followers = _followers.setdefault(first.mod, {})
    name = repr((first.kernel_args_sizevars_keys, [given[part] for part in _OF_THE_CANDIDATE]))
    if (known := followers.get(name)) is None:
        result = original(template, *args, **kwargs)
        if result and result.input_call_args == first.input_call_args and result.mod is not first.mod:
            followers[name] = result._replace(
                kernel_options=result.kernel_options | dict.fromkeys(_OF_THE_GEMM)
            )
        return result
    renamed = dict(zip(known.input_call_args, first.input_call_args, strict=True))
    # These say which inputs may be fused with. Their fields differ between versions.
    input_sets = {field: names for field, names in known._asdict().items() if isinstance(names, OrderedSet)}
    return known._replace(
        input_call_args=first.input_call_args,
        **{field: OrderedSet(map(renamed.__getitem__, names)) for field, names in input_sets.items()},
        kernel_options=known.kernel_options | {part: given[part] for part in _OF_THE_GEMM},
    )


HOOKS = [
    Hook(
        "torch._inductor.select_algorithm:TritonTemplate.generate_and_load",
        ("self", "input_nodes", "num_stages", "num_warps", "call_sizes"),
        _generate,
    )
]
