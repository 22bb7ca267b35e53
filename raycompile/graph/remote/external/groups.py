"""Process groups. A job gives each a stand-in name, so that ranks in different groups share the job."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule, Node

from raycompile.graph.caching.graph_facts import is_collective
from raycompile.graph.remote import target
from raycompile.torch_api.traits import all_nodes

_STAND_IN = "raycompile_group_{}_"
_STAND_INS = re.compile(_STAND_IN.format(r"(\d+)"))

# It is written into generated code, between quotes.
_PLAIN_NAME = re.compile(r"[\w:.-]+")

_registered: list[object] = []
"""torch's registry does not keep a group alive."""


def _mentions(graph: GraphModule) -> Iterator[tuple[Node, int | str, Any]]:
    """Each with where the group is among the node's arguments, and what is given for it."""
    for node in (it for it in all_nodes(graph) if is_collective(it.target)):
        for position, argument in enumerate(node.target._schema.arguments):
            if argument.name == "group_name" and position < len(node.args):
                yield node, position, node.args[position]
            elif argument.name == "group_name":
                yield node, argument.name, node.kwargs.get(argument.name)


def names_in(graph: GraphModule) -> list[str]:
    """In the order of first use. Raises LookupError for a group that the graph takes as an object."""
    names = list(dict.fromkeys(name for _, _, name in _mentions(graph)))
    if not all(isinstance(it, str) and _PLAIN_NAME.fullmatch(it) for it in names):
        raise LookupError("it has a process group without a plain name")
    return names


def sizes(names: list[str]) -> list[int]:
    return [torch.distributed.distributed_c10d._get_group_size_by_name(it) for it in names]


def with_stand_ins(graph: GraphModule, names: list[str]) -> GraphModule:
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        graph = copy.deepcopy(graph)
    for node, place, name in list(_mentions(graph)):
        update = node.update_arg if isinstance(place, int) else node.update_kwarg
        update(place, _STAND_IN.format(names.index(name)))
    for module in (it for it in graph.modules() if isinstance(it, GraphModule)):
        module.recompile()
    return graph


def with_own_names(text: str, names: list[str]) -> str:
    return _STAND_INS.sub(lambda found: names[int(found[1])], text)


def stand_in(sizes: list[int]) -> None:
    """On an actor. The groups have a size and nothing else, so no code can depend on who asked for it."""

    class Group(torch.distributed.ProcessGroup):  # type: ignore[misc]
        def rank(self) -> NoReturn:
            target.refuse("its rank")

    for number, size in enumerate(sizes):
        _registered.append(group := Group(0, size))
        torch._C._distributed_c10d._register_process_group(_STAND_IN.format(number), group)
