"""A graph that is to be compiled, as the cutter hands it to whatever compiles it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from raycompile.report import activity

Compiled = Callable[..., Sequence[object]]
CompileOne = Callable[[GraphModule, Sequence[object]], Compiled]


class Task(NamedTuple):
    name: str
    """For the user, in errors and on the timeline."""

    graph: GraphModule
    inputs: Sequence[object]

    compile: Callable[[Sequence[object]], Compiled]
    """Calls ``compile_fx`` with such inputs. It may be called again after an exception has ended it."""

    @classmethod
    def whole(cls, graph: GraphModule, inputs: Sequence[object], compile_one: CompileOne) -> "Task":
        return cls(graph_name(), graph, inputs, functools.partial(compile_one, graph))


CompileAll = Callable[[Sequence[Task]], list[Compiled]]


def graph_name() -> str:
    """Dynamo's number for the frame's compile, as its logs show it, and the frame's own name."""
    frame = activity.outermost_step()
    return f"graph {torch._guards.CompileContext.current_compile_id() or ''}".strip() + (
        frame and f" of {frame}"
    )


def one_by_one(tasks: Sequence[Task]) -> list[Compiled]:
    return [task.compile(task.inputs) for task in tasks]
