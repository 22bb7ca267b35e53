"""What starts early, at each moment on the way to a compile."""

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import config
from torch.fx import GraphModule
from torch.utils._triton import has_triton_package

from raycompile.compilation.compilation import Compilation
from raycompile.compilation.marks import Mark
from raycompile.frontend import features
from raycompile.frontend.warmup.hints import only_a_hint
from raycompile.graph.remote import actors_toolchain
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import WARM_WORKERS, StartWorkers
from raycompile.jobs.toolchain import Toolchain
from raycompile.system import machine
from raycompile.torch_api.hook import are_installed
from raycompile.torch_api.traits import tunes_widely, uses_gpu

if TYPE_CHECKING:
    from raycompile.frontend.warmup.first_layers import FirstLayers
    from raycompile.frontend.warmup.libraries import LibraryWarmup

_FIRST_GRAPH_ACTORS = 2  # For a forward and a backward graph.
_SMALL_GRAPH_NODES = 32

GRAPH_ACTORS_AT = {128: 4, 256: 8}
"""By the number of nodes so far. A graph in pieces has four or more distinct ones, and two jobs for each."""


class Warmup:
    """The public methods are the moments, in their order. None raises, or waits for the cluster.

    Their imports are late, since they are slow and any may fail on a new torch.
    """

    def __init__(
        self, compilation: Compilation, mark: Mark | None = None, options: dict[str, object] | None = None
    ) -> None:
        """No worker starts if the store has ``mark``. Inductor's ``options`` need not be in force yet."""
        self.compilation, self.mark, self._options = compilation, mark, options or {}
        self.first_layers: FirstLayers | None = None
        self._libraries: LibraryWarmup | None = None

    @only_a_hint()
    def while_the_program_loads(self, gpu: int | None) -> None:
        """In the process that gives the head start, again and again."""
        if gpu is None:
            features.install()
        elif has_triton_package():
            from raycompile.frontend.warmup import triton

            self._start(actors_toolchain.describe(gpu), _FIRST_GRAPH_ACTORS, is_worth_a_cluster=True)
            triton.start_for_gpu()
        self.with_inductor_imported(gpu is not None)

    @only_a_hint()
    def before_tracing(self, gpu: int | None) -> None:
        """As Dynamo begins a frame. Graph actors take the longest to start."""
        if gpu is not None and machine.has_spare_cores():
            with config.patch(self._options):
                self._start(
                    actors_toolchain.describe(gpu), _FIRST_GRAPH_ACTORS, is_worth_a_cluster=tunes_widely()
                )
        if has_triton_package() and not self.compilation.is_serial:
            from raycompile.frontend.warmup import triton

            triton.start_hashing()

    @only_a_hint()
    def with_inductor_imported(self, is_for_gpu: bool) -> None:
        """Just after that. For a GPU it needs none of Inductor's slow modules."""
        if self.compilation.is_serial or (is_for_gpu and not has_triton_package()):
            return
        with config.patch(self._options):
            if is_for_gpu:
                self._prepare_triton()
            else:
                from raycompile.frontend.warmup import cpu

                if self.mark is None or not self.mark.is_known_to_be_there:  # Describing these takes a while.
                    toolchain, header = cpu.toolchain_and_header()
                    self._start(toolchain, header=header)
                cpu.start_probes(self.compilation)

    @only_a_hint()
    def as_tracing_begins(self) -> None:
        if machine.has_spare_cores() and not self.compilation.is_serial:
            from raycompile.frontend.warmup.libraries import LibraryWarmup

            self._libraries = LibraryWarmup()
        if features.install().has("pieces"):
            from raycompile.frontend.warmup.first_layers import FirstLayers

            self.first_layers = FirstLayers(self.compilation, self.mark, self._options)

    @only_a_hint()
    def after_a_call(
        self, target: object, args: Sequence[Any], kwargs: dict[str, Any], result: object
    ) -> None:
        if self._libraries is not None:
            self._libraries.start_for(target, args, kwargs, result)

    @only_a_hint()
    def as_the_graph_grows(self, nodes: int) -> None:
        """``nodes`` is in ``GRAPH_ACTORS_AT``."""
        from raycompile.graph import placement

        with contextlib.suppress(placement.CompileHereError):
            with config.patch(self._options):
                placement.check_process(self.compilation)
            is_always_cut = self.compilation.settings.pieces == "on"
            size = max(GRAPH_ACTORS_AT) if is_always_cut else nodes
            toolchain = actors_toolchain.describe(current_gpu())
            self._start(toolchain, GRAPH_ACTORS_AT[size], is_worth_a_cluster=size == max(GRAPH_ACTORS_AT))

    @only_a_hint()
    def after_the_first_layers(self, tracer: object) -> None:
        assert self.first_layers is not None
        self.first_layers.work(tracer)

    @only_a_hint()
    def once_traced(self, graph: GraphModule, inputs: Sequence[Any]) -> None:
        """A small GPU graph compiles in about a second, so it waits for no cluster to start."""
        compilation, settings = self.compilation, self.compilation.settings
        insists = compilation.is_serial or settings.worker_wait_s or settings.on_miss == "raise"
        if insists or not _is_small(graph) or not uses_gpu(inputs):
            return
        with config.patch(self._options):
            compilation.store.waits_for_start = tunes_widely()
        if not compilation.store.waits_for_start:
            self._prepare_local_builders()

    def within_the_backend(self) -> contextlib.AbstractContextManager[None]:
        return self._libraries.making_random_calls() if self._libraries else contextlib.nullcontext()

    @only_a_hint()
    def before_generating(self, is_for_gpu: bool) -> None:
        """No cache has the graph, and this process is to generate its code."""
        self.with_inductor_imported(is_for_gpu)
        if is_for_gpu and not (self.compilation.is_serial or self.compilation.settings.worker_wait_s):
            self._prepare_local_builders()

    @only_a_hint()
    def as_the_frame_ends(self) -> None:
        """Also after an error."""
        if self.first_layers is not None:
            self.first_layers.jobs.cancel()
        if self._libraries is not None:
            self._libraries.finish()

    def _prepare_local_builders(self) -> None:
        if self.compilation.settings.fallback and has_triton_package():
            from raycompile.kernels import triton_jobs

            self.compilation.builds.client.prepare_local_builders(triton_jobs.toolchain())

    def _prepare_triton(self) -> None:
        from raycompile.frontend.warmup import triton
        from raycompile.kernels import triton_jobs

        self._start(triton_jobs.toolchain())
        if are_installed(triton.HOOKS):
            triton.start_for_gpu()
        if tunes_widely() and not torch.version.hip:
            from raycompile.tuning import gpu_lease, templates

            if are_installed(templates.HOOKS):
                notice, client = gpu_lease.advance_notice(), self.compilation.builds.client
                self._unless_marked(lambda: client.call(notice))

    def _start(
        self,
        toolchain: Toolchain,
        count: int = 0,
        header: Job | None = None,
        is_worth_a_cluster: bool = False,
    ) -> None:
        if not self.compilation.is_serial:
            count = count or WARM_WORKERS * (2 if tunes_widely() else 1)
            count = min(count, self.compilation.settings.max_workers)
            request = StartWorkers(toolchain, count, header, is_worth_a_cluster)
            client = self.compilation.builds.client
            self._unless_marked(lambda: client.warm(request))

    def _unless_marked(self, work: Callable[[], object]) -> None:
        work() if self.mark is None else self.mark.if_missing(work)


def current_gpu() -> int | None:
    """None unless the program has initialised CUDA."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def _is_small(graph: GraphModule) -> bool:
    """One higher-order operator, such as flex attention, can take as long as a whole model."""
    nodes = graph.graph.nodes
    return len(nodes) <= _SMALL_GRAPH_NODES and not any(
        isinstance(node.target, torch._ops.HigherOrderOperator) for node in nodes
    )


tracing: ContextVar[Warmup | None] = ContextVar("raycompile_tracing", default=None)
"""That of the frame which Dynamo is tracing."""
