"""Guesses a model's pieces from its first layers, and sends them while Dynamo traces the others."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.output_graph import FakeRootModule
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import _disable_current_modes

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.marks import Mark
from raycompile.cut import plan as planning
from raycompile.cut import split
from raycompile.cut.flow import LeaveWholeError
from raycompile.cut.plan import Plan
from raycompile.cut.split import Segment
from raycompile.graph import placement
from raycompile.graph.call_context import CallContext, without_function_modes
from raycompile.graph.process_state import ThreadModes
from raycompile.graph.remote.early_jobs import EarlyJobs
from raycompile.graph.request import Request, graph_name
from raycompile.report import activity
from raycompile.torch_api.traits import times_candidates

NODES_FOR_A_GUESS = (512, 1024)
"""The first is enough for four layers of most language models. The second is tried if it was not."""


class FirstLayers:
    """Make it as Dynamo begins a frame. Inductor's ``options`` need not be in force."""

    def __init__(self, compilation: Compilation, mark: Mark | None, options: dict[str, object]) -> None:
        self._compilation, self._mark, self._options = compilation, mark, options
        self.jobs = EarlyJobs()

        # Dynamo changes the modes as it traces, and puts them back for the backend.
        self._modes = ThreadModes.capture()

        # In the background, the first step would wait for a guess and gain nothing.
        settings = compilation.settings
        may_guess = not (compilation.is_serial or settings.background or settings.on_miss == "raise")
        self._tries = list(NODES_FOR_A_GUESS) if may_guess else []

    def has_work(self, nodes: int) -> bool:
        """Dynamo asks at each node."""
        if self._tries and nodes >= self._tries[0]:
            is_ready = placement.has_actors(self._compilation) and (self._mark is None or self._mark.is_known)
            return is_ready or bool(self._compilation.settings.worker_wait_s)
        return self.jobs.has_news

    def work(self, tracer: Any) -> None:
        """``tracer`` is Dynamo's for the graph, or for a subgraph."""
        if not self._tries:
            self.jobs.follow()
        elif tracer.output_graph.current_tracer.parent is None:
            self._try_next(tracer.output_graph)

    def _try_next(self, output: Any) -> None:
        """``output`` is Dynamo's OutputGraph. Only too few layers are a reason to try again."""
        (nodes, *later), self._tries = self._tries, []
        is_stored = self._mark is not None and not self._mark.is_missing()
        if is_stored or torch._C._are_functorch_transforms_active():
            return
        try:
            with activity.step("guessing pieces"), self._as_for_the_backend():
                self._guess(output, nodes)
        except LeaveWholeError as error:
            self._tries = later if error.reason == "small_graph" else []

    @contextlib.contextmanager
    def _as_for_the_backend(self) -> Iterator[None]:
        dynamos = TracingContext.get()
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            own = TracingContext(FakeTensorMode(shape_env=dynamos.fake_mode.shape_env))
        own.tensor_to_context = dynamos.tensor_to_context
        with (
            without_function_modes(),
            _disable_current_modes(),
            self._modes.restored(),
            config.patch(self._options),
            context.entered(self._compilation),
            tracing(own),
        ):
            yield

    def _guess(self, output: Any, nodes: int) -> None:
        # Making a key for dynamic sizes could add guards. No GPU is lent for tuning until Dynamo is done.
        if output.shape_env.var_to_range or times_candidates():
            return
        if placement.is_traced_here(so_far := _graph_so_far(output, nodes)):
            return
        splitter = getattr(output.compiler_fn, "__self__", None)  # Dynamo's own, within a DDP model.
        settings, bucket_bytes = self._compilation.settings, getattr(splitter, "bucket_bytes_cap", 0)
        plan = planning.make(so_far.graph, so_far.inputs, settings, bucket_bytes, is_unfinished=True)
        call = CallContext(self._compilation)
        for number, segment in enumerate(_likely_pieces(plan), 1):
            name = f"{so_far.name}, guessed piece {number}"
            self.jobs.send(call, split.request(name, plan.flow, segment, call.fake_mode))


def _graph_so_far(output: Any, most_steps: int) -> Request:
    """A copy that returns nothing. Dynamo may not have found the latest node's value yet."""
    nodes = list(output.graph.nodes)[:-1]
    steps = [it for it in nodes if it.op != "placeholder"][:most_steps]
    read = {argument for step in steps for argument in step.all_input_nodes}
    placeholders = [it for it in nodes if it.op == "placeholder" and it in read]
    graph, copies = Graph(), dict[Node, Node]()
    for node in (*placeholders, *steps):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for node in reversed(graph.nodes):
        if node.target is operator.getitem and not node.users:  # Dynamo will drop these.
            graph.erase_node(node)
    graph.output(())
    module = _LazyGraphModule(FakeRootModule(output.nn_modules), graph)
    module.meta["dynamo_compile_id"] = output.dynamo_compile_id
    return Request(graph_name(), module, [it.meta["grapharg"].example for it in placeholders])


def _likely_pieces(plan: Plan) -> Iterator[Segment]:
    """The layer that repeats, the same as a model's last layer, and the pieces before them.

    No layer follows the last, so it hands on only its final value, and not the residual beside it.
    """
    pieces, firsts = plan.pieces, dict[int, Segment]()
    for piece, segment in zip(pieces, plan.segments, strict=True):
        firsts.setdefault(piece, segment)
    number = max(firsts, key=lambda it: (pieces.count(it) - 1) * (firsts[it].end - firsts[it].start))
    if pieces.count(number) < 2:
        raise LeaveWholeError("small_graph", "no piece repeats yet")
    yield (layer := firsts[number])
    if len(layer.outputs) > 1 and not layer.linking.image_outputs:
        yield dataclasses.replace(layer, outputs=layer.outputs[-1:])
    yield from (firsts[it] for it in range(number))
