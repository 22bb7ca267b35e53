"""Makes the three jobs of a request, and turns their results into values for this process's GPU."""

import pickle
from dataclasses import replace
from typing import Any, Literal

import torch
from torch._guards import TracingContext
from torch._inductor.codecache import code_hash
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule

from raycompile.compilation.compilation import Compilation
from raycompile.graph.aten import AtenGraph, Corrections
from raycompile.graph.caching import keys
from raycompile.graph.caching.entries import Prepared
from raycompile.graph.placement import CompileHereError
from raycompile.graph.process_state import ProcessState
from raycompile.graph.remote import actors_toolchain, gpu_index, snapshot, target
from raycompile.graph.remote.external import groups
from raycompile.graph.remote.external.externals import Externals
from raycompile.graph.remote.logs import LogSettings
from raycompile.graph.remote.probed import Probed
from raycompile.graph.remote.results import PackedGraph
from raycompile.graph.request import Request
from raycompile.jobs.job import GraphBuild, Job
from raycompile.report.write_recording import recorder
from raycompile.torch_api.traits import accelerators, uses_gpu
from raycompile.torch_api.types import AutogradEntry


class GraphJobs:
    def __init__(
        self, compilation: Compilation, request: Request, prepared: Prepared, state: ProcessState
    ) -> None:
        self._name, self._prepared = request.name, prepared
        is_for_gpu = uses_gpu(prepared.fake_inputs) or bool(accelerators(request.graph))
        self._index = torch.cuda.current_device() if is_for_gpu else None

        self.digests = gpu_index.Digests(gpu_index.to_stand_in(request.graph, prepared.fake_inputs))

        gpu = target.Gpu.here(as_stand_in=self.digests.renumbering is not None) if is_for_gpu else None
        self._setting = snapshot.Setting(state, Probed.here(is_for_gpu), gpu)
        self._compilers_digest = keys.of_compiler(compilation, is_for_gpu)
        self._toolchain = actors_toolchain.describe(self._index)
        self._groups: list[str] = []
        # Guards come from the example's sizes, so another example may need other code.
        examples = [it.node.hint for it in prepared.sizes]
        asker = compilation.settings.namespace_or_user, self._compilers_digest, keys.machine()
        self._in_every_key = asker, gpu and gpu.number, examples, recorder.is_on, LogSettings.here()

    def to_trace(self, graph: GraphModule, autograds_key: str, fake_mode: FakeTensorMode) -> Job:
        """Raises CompileHereError."""
        build = GraphBuild(self._dump(graph, self._prepared.fake_inputs, fake_mode), graph.code)
        return self._job(build, self.digests.for_any_gpu(autograds_key))

    def pack(self, graph: AtenGraph, inductors_key: str, context: TracingContext) -> PackedGraph:
        """For a graph that was traced here. Raises CompileHereError."""
        try:
            self._groups = list(dict.fromkeys((*self._groups, *groups.names_in(graph.module))))
            with graph.compiling(context):
                externals = Externals.of(graph.module, self._groups, context.fake_mode)
        except Exception as error:  # The user's fake kernels run here.
            raise CompileHereError("graph_cannot_be_sent", str(error)) from None
        if self._groups:
            graph = replace(graph, module=groups.with_stand_ins(graph.module, self._groups))
            with graph.compiling(context), self.digests.noted():
                inductors_key = f"{graph.key()} {externals.group_sizes}"
        dumped = self._dump(graph, self._prepared.sizes, context.fake_mode, externals)
        return PackedGraph(dumped, graph.module.code, self.digests.for_any_gpu(inductors_key))

    def to_generate(
        self, stage: Literal["forward", "backward"], graph: PackedGraph, corrections: Corrections
    ) -> Job:
        """Its key is of the ATen graph's content, so code never meets a graph from another tracing."""
        build = GraphBuild(graph.snapshot, graph.code, stage=stage, corrections=tuple(corrections))
        return self._job(build, graph.digest, corrections)

    def entry_from(self, pickled: bytes) -> AutogradEntry:
        renumbering = self.digests.renumbering
        return gpu_index.entry_for(renumbering.old, pickled) if renumbering else pickle.loads(pickled)

    def code_from(self, pickled: bytes) -> Any:
        """Raises CompileHereError."""
        renumbering = self.digests.renumbering
        code = gpu_index.code_for(renumbering.old, pickled) if renumbering else pickle.loads(pickled)
        if renumbering or self._groups:
            code.source_code = groups.with_own_names(code.source_code, self._groups)
            code.cache_key = code_hash(code.source_code.strip())
        return code

    def code_key(self, job: Job) -> str:
        """For Inductor's cache, which the ranks of a node share."""
        return f"f{job.key}gpu{self._index}"

    @property
    def to_own_gpu(self) -> gpu_index.Renumbering | None:
        return self.digests.renumbering and gpu_index.from_stand_in(self.digests.renumbering.old)

    def _job(self, build: GraphBuild, *content: object) -> Job:
        key = self._toolchain.key(build.stage, content, self._in_every_key)
        name = self._name if build.stage == "forward" else f"{self._name}, {build.stage}"
        return Job(key, name, self._toolchain, build)

    def _dump(
        self,
        graph: GraphModule | AtenGraph,
        inputs: list[Any],
        fake_mode: FakeTensorMode,
        externals: Externals | None = None,
    ) -> bytes:
        content = snapshot.Snapshot(
            graph, inputs, self._compilers_digest, recorder.is_on, externals, LogSettings.here()
        )
        try:
            return snapshot.dumps(self._setting, content, fake_mode, self.digests.renumbering)
        except Exception as error:  # Pickling can fail in any way.
            raise CompileHereError("graph_cannot_be_sent", repr(error)) from error
