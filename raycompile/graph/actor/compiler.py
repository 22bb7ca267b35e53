"""Does a graph actor's job: it traces a graph, or generates code. It builds and loads nothing."""

import contextlib
import functools
import gc
import pickle
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor import compile_fx, config
from torch._inductor.codecache import FxGraphCache
from torch._prims import rng_prims
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from raycompile.compilation.compilation import Compilation
from raycompile.compilation.context import entered
from raycompile.graph import aten, kernel_accesses, memory_report
from raycompile.graph import tracing as graph_tracing
from raycompile.graph.actor import cpu_constants
from raycompile.graph.actor.timings import Timings
from raycompile.graph.aten import AtenGraph, Corrections, CudaGraphs
from raycompile.graph.caching import entries, graph_facts, keys, registered, store_hooks
from raycompile.graph.placement import CompileHereError
from raycompile.graph.remote import logs, snapshot, target
from raycompile.graph.remote.external.triton_kernels import KernelTable
from raycompile.graph.remote.probed import Probed
from raycompile.graph.remote.results import CodeResult, Delivery, Kernel, PackedGraph, Part, TraceResult
from raycompile.graph.remote.snapshot import Reader, Setting, Snapshot
from raycompile.jobs.job import GraphBuild
from raycompile.settings import Settings
from raycompile.system import digests
from raycompile.system.gc_thresholds import collecting_less
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import tunes_widely
from raycompile.tuning import template_reuse
from raycompile.tuning.at_codegen import MadeUpInputs

_NO_CACHE = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "compile_threads": 1}


class GraphCompiler:
    """It changes torch for good, and is for one job apart from its warm-up."""

    def __init__(self, cuda: target.FakeCuda | None) -> None:
        self._cuda = cuda
        self._report: Callable[[Part], None] = lambda _: None
        self._is_recorded = False
        self._generator: Any = None
        """Inductor's object for the Triton kernel that is being defined."""
        self._kernels: list[Kernel] = []
        self._memory_estimate: tuple[Any, ...] | None = None
        self._saved = b""

        torch.hub.tqdm.monitor_interval = 0  # Its thread could hold a lock at the moment of a fork.
        # Checkpointed attention and dropout use this. Later versions of torch mark it so themselves.
        rng_prims.graphsafe_run_with_rng_state._cacheable = True
        for hook in (
            *registered.HOOKS,
            *cpu_constants.HOOKS,
            *graph_tracing.HOOKS,
            *aten.HOOKS,
            *template_reuse.HOOKS,
            *kernel_accesses.HOOKS,
            *self._hooks(),
        ):
            hook.install()

    def warm_up(self) -> None:
        """Pay for Inductor's late imports and its patterns. Autograd must not run: it starts threads."""
        Probed({"hash": ""}, "", []).adopt()
        mode = FakeTensorMode(shape_env=ShapeEnv())
        with mode:
            x = torch.empty(64, 64, device=f"cuda:{target.STAND_IN}" if self._cuda else "cpu")
        graph = torch.fx.symbolic_trace(lambda x: ((x @ x).softmax(-1) + x,))
        with (
            contextlib.suppress(Exception),
            tracing(TracingContext(mode)),
            torch.no_grad(),
            collecting_less(),
        ):
            compile_fx.compile_fx(graph, [x])
            keys.of_compiler(Compilation(Settings()), uses_gpu=False)
        target.refused.clear()
        compile_fx._warn_tf32_disabled.cache_clear()
        gc.freeze()  # A fork's collector would otherwise touch, and so copy, every page.

    def run(
        self,
        build: GraphBuild,
        report: Callable[[Part], None],
        await_answer: Callable[[str], bytes | None],
        is_replay: bool,
    ) -> Delivery:
        """A replay takes any compiler for the asker's, and goes on from tracing to the code."""
        self._report, self._kernels, timings = report, [], Timings(report, await_answer)
        setting = (reader := Reader(build.snapshot)).setting()
        if self._cuda is not None and setting.gpu is not None:
            self._cuda.become(setting.gpu)
        setting.probed.adopt()
        with setting.process.restored(), collecting_less():
            content = reader.snapshot()
            self._is_recorded = content.is_recorded
            compilation = Compilation(Settings(force=True))
            if (
                keys.of_compiler(compilation, self._cuda is not None) != content.compilers_digest
                and not is_replay
            ):
                raise CompileHereError("graph_actor_differs", "its compiler is not set up as the asker's")
            if content.externals is not None:
                content.externals.stand_in()
            for hook in timings.hooks():
                hook.install()
            graph = content.graph
            compile_id = (graph.module if isinstance(graph, AtenGraph) else graph).meta.get(
                "dynamo_compile_id"
            )
            with (
                tracing(context := TracingContext(reader.fake_mode)),
                compile_context(CompileContext(compile_id)),
                entered(compilation),
                logs.captured(None if is_replay else content.logs) as output,
            ):
                result: TraceResult | CodeResult
                if isinstance(graph, AtenGraph):
                    corrected = graph.corrected(Corrections(*build.corrections), reader.fake_mode)  # type: ignore[arg-type]
                    result = self._generate(corrected, content.inputs, context)
                else:
                    result = self._trace(setting, content, context, is_replay)
        return Delivery(result, output, timings.are_trusted)

    def _trace(
        self, setting: Setting, content: Snapshot, context: TracingContext, is_replay: bool
    ) -> TraceResult:
        traced = graph_tracing.trace(content.graph, content.inputs, context)
        sizes = entries.Prepared(content.inputs, None).sizes

        def pack(graph: AtenGraph) -> PackedGraph:
            try:
                if KernelTable.of(graph.module).kernels:
                    raise pickle.PicklingError("it has Triton kernels of this actor's")
                dumped = snapshot.dumps(
                    setting, replace(content, graph=graph, inputs=sizes), context.fake_mode, None
                )
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise CompileHereError("graph_cannot_be_sent", repr(error)) from None
            with graph.compiling(context):
                key = graph.key() if graph.needs_code else None
            if is_replay and key:
                self._generate(graph, sizes, context)
            digest = key and key + digests.short((graph.donated, graph_facts.output_notes(graph.module)))
            return PackedGraph(dumped, graph.module.code, digest)

        forward, backward = pack(traced.forward), pack(traced.backward) if traced.backward else None
        packed = graph_tracing.Traced(pickle.dumps(traced.entry), forward, backward, traced.saved)
        return TraceResult(packed, entries.guards_on(sizes))

    def _generate(self, graph: AtenGraph, sizes: list[torch.SymInt], context: TracingContext) -> CodeResult:
        start_ns = time.time_ns()
        with graph.compiling(context), config.patch(_NO_CACHE):
            code = graph.generate(CudaGraphs.new())
            if any(isinstance(it, FakeTensor) for it in (code.constants or {}).values()):
                raise CompileHereError("graph_needs_gpu", "its code keeps a constant on the GPU")
            code._time_taken_ns = time.time_ns() - start_ns
            FxGraphCache._save_graph("none", code, graph.inputs, local=True, remote_cache=None)
        if not self._saved:
            raise CompileHereError("graph_cannot_be_sent", "Inductor cannot pickle its code")
        return CodeResult(self._saved, entries.guards_on(sizes), self._kernels, self._memory_estimate)

    def _define_kernel(
        self, original: Callable[..., Any], wrapper: Any, name: str, body: str, *args: Any, **kwargs: Any
    ) -> Any:
        # From torch 2.16 on, a Triton kernel's body is plain code, and the call's arguments are kept apart.
        arguments = getattr(wrapper, "kernel_sources", {}).get(name)
        inputs = MadeUpInputs.of(self._generator) if self._generator and tunes_widely() else None
        self._kernels.append(
            Kernel(name, f"async_compile.triton{arguments!r}" if arguments else body, inputs)
        )
        self._report(self._kernels[-1])
        return original(wrapper, name, body, *args, **kwargs)

    def _define_triton_kernel(
        self, original: Callable[..., Any], backend: Any, src_code: str, node_schedule: Any, kernel: Any
    ) -> Any:
        with mock.patch.object(self, "_generator", kernel):
            return original(backend, src_code, node_schedule, kernel)

    def _save_code(self, _original: Any, _key: str, content: bytes) -> None:
        self._saved = content

    def _signpost(self, _original: Any, *signpost: Any, **named: Any) -> None:
        if self._is_recorded and "orm" in named["parameters"]:
            self._memory_estimate = named["category"], named["name"], named["parameters"]

    def _schedule(
        self, original: Callable[..., None], scheduler: Any, *args: object, **kwargs: object
    ) -> None:
        original(scheduler, *args, **kwargs)
        if self._is_recorded:
            memory_report.estimate_if_not_reordered(scheduler)

    def _hooks(self) -> list[Hook]:
        by_target: dict[str, Callable[..., object]] = {
            "codecache:FxGraphCache._write_to_local_cache": self._save_code,
            "codecache:PyCodeCache.load_by_key_path": _load_module,
            "codegen.wrapper:PythonWrapperCodegen.define_kernel": self._define_kernel,
            "codegen.triton:TritonScheduling.define_kernel": self._define_triton_kernel,
            # The asker sets up CUDA graphs, as it loads the code.
            "output_code:CompiledFxGraph.post_compile": lambda *_: None,
            "output_code:CompiledFxGraph.prepare_for_serialization": store_hooks.drop_environment,
            "memory:signpost_event": self._signpost,
            "scheduler:Scheduler.__init__": self._schedule,
            "async_compile:AsyncCompile.wakeup": lambda *_: None,
            "async_compile:AsyncCompile.use_process_pool": lambda *_: False,
        }
        hooks = [Hook(f"torch._inductor.{name}", (), wrapper) for name, wrapper in by_target.items()]
        # It writes a script to repeat the compile, which no entry of ours keeps.
        return [*hooks, Hook("torch._dynamo.repro.after_aot:save_graph_repro", (), lambda *_, **__: None)]


_HAS_ASSERT = "asserts_need_real_inputs"
"""torch 2.16 marks a kernel so if random inputs could trip its assert, and then does not time its fusions."""


class _Module:
    """Stands in for a generated module, which only the asker can load."""

    call = None

    def __init__(self, key: str, path: str) -> None:
        self.key, self.__file__ = key, path
        self.kernel_sources: dict[str, tuple[str, str]] = {}

    @property
    def triton_(self) -> SimpleNamespace:
        """The module's kernel, with the little that the scheduler asks of it."""
        has_assert = f"{_HAS_ASSERT!r}: True" in Path(self.__file__).read_text(encoding="utf-8")
        # Later versions build some fusions only to see whether they build, and swallow any error.
        build = functools.partial(target.refuse, "a kernel's binary")
        return SimpleNamespace(precompile=build, inductor_meta={_HAS_ASSERT: has_assert})


_module = functools.cache(_Module)


def _load_module(_original: Any, _cls: Any, key: str, path: str, *args: object, **kwargs: Any) -> _Module:
    """Inductor loads the graph's own module, and one for each candidate that is to be timed."""
    module = _module(key, path)
    module.kernel_sources |= kwargs.get("kernel_sources") or {}
    return module
