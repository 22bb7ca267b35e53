"""The user's operators. Each travels as its schemas and tags, with what its fake kernel gave the graph."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops import auto_functionalize, effects
from torch._inductor import decomposition, lowering
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raycompile.graph.caching import registered
from raycompile.graph.remote import target
from raycompile.torch_api.traits import all_nodes

# These make an operator that writes to its arguments functional. Each is given with what calls the operator.
_FUNCTIONAL_FORMS = {
    auto_functionalize.auto_functionalized: auto_functionalize.auto_functionalized_dense,
    auto_functionalize.auto_functionalized_v2: auto_functionalize.auto_functionalized_v2_dense,
}

_libraries: dict[str, torch.library.Library] = {}
"""On an actor, by the name of the operator that each defines."""


class Definition(NamedTuple):
    name: str
    """As in ``library::operator``."""

    overloads: list[tuple[str, list[str]]]
    """Each schema, with its tags. Inductor may prefer an overload that the graph does not name."""

    @classmethod
    def of(cls, operator: Any) -> "Definition":
        packet = getattr(operator, "overloadpacket", operator)
        overloads = (getattr(packet, name) for name in packet.overloads())
        return cls(
            packet._qualified_op_name, [(str(it._schema), [tag.name for tag in it.tags]) for it in overloads]
        )

    def define(self) -> None:
        if self.name not in _libraries:
            _libraries[self.name] = library = torch.library.Library(self.name.partition("::")[0], "FRAGMENT")
            for schema, tags in self.overloads:
                library.define(schema, tags=[getattr(torch.Tag, it) for it in tags])


class Behaviour(NamedTuple):
    """What Inductor can find out about an operator, beyond its definition."""

    operator: Any
    has_side_effect: bool
    layout_rule: Callable[..., object] | None

    calls: list[tuple[object, object]]
    """The arguments of its fake kernel, each with the result."""

    def stand_in(self) -> None:
        if self.has_side_effect:
            torch.fx.node.has_side_effect(self.operator)
        lowering.make_fallback(self.operator, self.layout_rule)
        library = _libraries[self.operator._schema.name]
        torch.library.register_fake(self.operator, functools.partial(_replay, self), lib=library)


def _users(node: Node) -> Iterator[Any]:
    return filter(registered.is_users_operator, (node.target, *node.args[:2]))


def check(graph: GraphModule) -> None:
    """Raises LookupError if Inductor would run the user's code for an operator, or read its data."""
    for node in all_nodes(graph):
        for operator in _users(node):
            if registered.has_own_lowering(operator) or operator in decomposition.select_decomp_table():
                raise LookupError(f"the program has told Inductor how to lower {operator}")
            if registered.takes_symmetric_memory(operator):
                raise LookupError(f"{operator} takes symmetric memory")
            if node.target is not operator and node.target not in _FUNCTIONAL_FORMS:
                raise LookupError(f"{operator} is called through {node.target}")
            if node.meta.get("unbacked_bindings") or effects._get_effect(operator):
                raise LookupError(f"the results of {operator} depend on data, or it has an effect")


def behaviours(graph: GraphModule, fake_mode: FakeTensorMode) -> list[Behaviour]:
    """This runs the fake kernels once more. Raises LookupError."""
    with fake_mode, fake_mode.shape_env.suppress_guards(), torch.no_grad(), _Recorder() as recorder:
        for node in (it for it in all_nodes(graph) if any(_users(it))):
            for args, kwargs in _likely_arguments(node):
                _FUNCTIONAL_FORMS.get(node.target, node.target)(*args, **kwargs)
    return [
        Behaviour(
            operator,
            operator in torch.fx.node._side_effectful_functions,
            registered.layout_rule(operator),
            list(calls.values()),
        )
        for operator, calls in recorder.calls.items()
    ]


def _likely_arguments(node: Node) -> Iterator[Any]:
    """As traced, and with the strides that they had in eager mode, which Inductor may restore."""
    yield (traced := torch.fx.map_arg((node.args, node.kwargs), lambda it: it.meta.get("val")))
    if len(eager := _tensors(node.meta.get("eager_input_vals"))) == len(_tensors(traced)):
        yield tree_map_only(torch.Tensor, lambda _: eager.pop(0), traced)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, dict[str, tuple[object, object]]] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs := kwargs or {}))
        if registered.is_users_operator(operator):
            made, given = (_tensors(it) for it in (result, (args, kwargs)))
            memory = {it.untyped_storage()._cdata for it in made}
            memory -= {it.untyped_storage()._cdata for it in given}
            if len(memory) < len(made) or any(it.storage_offset() for it in made):
                raise LookupError(f"{operator} returns a view")
            calls = self.calls.setdefault(operator, {})
            _, earlier = calls.setdefault(_outline((args, kwargs)), ((args, kwargs), result))
            if _outline(earlier) != _outline(result):
                raise LookupError(f"{operator} gives different results for arguments that look alike")
        return result


def _tensors(values: object) -> list[torch.Tensor]:
    return [it for it in tree_leaves(values) if isinstance(it, torch.Tensor)]


def _outline(arguments: object) -> str:
    """All that a fake kernel can see of its arguments. A stride means nothing where the size is 1."""

    def form(value: object) -> object:
        if isinstance(value, (list, tuple)):
            return list(map(form, value))
        if isinstance(value, dict):
            return sorted((name, form(it)) for name, it in value.items())
        if not isinstance(value, torch.Tensor):
            return str(value)
        dims = zip(value.shape, value.stride(), strict=True)
        strides = [stride for size, stride in dims if not statically_known_true(size == 1)]
        return str((list(value.shape), strides, value.dtype, value.device))

    return str(form(arguments))


def _replay(behaviour: Behaviour, *args: object, **kwargs: object) -> object:
    if not behaviour.operator._schema.returns:
        return None
    wanted = _outline((args, kwargs))
    for arguments, result in behaviour.calls:
        if _outline(arguments) == wanted:
            return tree_map_only(torch.Tensor, lambda it: it.new_empty_strided(it.shape, it.stride()), result)
    target.refuse(f"the fake kernel of {behaviour.operator}, for {wanted}")
