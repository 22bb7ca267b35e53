"""Runs AOTAutograd and Inductor for a graph actor. It builds, loads and times nothing.

It sends each kernel as codegen emits it, and each cache entry as torch saves it.
"""

import contextlib
import functools
import gc
import os
import traceback
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor import compile_fx, config
from torch._inductor.utils import set_tracing_context_output_strides
from torch._prims import rng_prims
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from raycompile.inductor.compat.hook import Hook
from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.gc_thresholds import collecting_less
from raycompile.inductor.graphs import cache, donated_buffers, graph_keys, memory_report, registered
from raycompile.inductor.graphs.remote import device_facts, padding, process_state
from raycompile.inductor.graphs.remote.eligibility import NEEDS_NO_CODE, CompileHereError
from raycompile.inductor.graphs.remote.jobs import Kernel
from raycompile.inductor.graphs.remote.snapshot import Reader, Snapshot
from raycompile.inductor.worker import cpu_constants
from raycompile.inductor.worker.backward_fork import BackwardFork
from raycompile.jobs.job import GraphBuild, Job, Verdict
from raycompile.settings import Settings

Send = Callable[[tuple[str, object]], None]

_OWN_CACHES = {"fx_graph_remote_cache": False, "compile_threads": 1}
_ALL_AT_ONCE = {"force_non_lazy_backward_lowering": True, "enable_remote_autograd_cache": False}


class GraphCompiler:
    """It changes torch for good, and is for one job apart from its warm-up."""

    def __init__(self, cuda: device_facts.FakeCuda | None) -> None:
        self._cuda = cuda
        self._job_key, self._kind = "", "inference"
        self._snapshot: Snapshot | None = None
        self._has_traced = self._has_code = self._has_entry = False
        self._paddings: dict[str, bool] = {}
        self._send_from_main: Send = lambda _: None
        self._send_from_fork: Send | None = None
        self._fork = BackwardFork()

        torch.hub.tqdm.monitor_interval = 0  # Its thread could hold a lock at the moment of a fork.
        # Checkpointed attention and dropout use this. Later versions of torch mark it so themselves.
        rng_prims.graphsafe_run_with_rng_state._cacheable = True
        for hook in (*registered.HOOKS, *cpu_constants.HOOKS, *self._hooks()):
            hook.install()

    def warm_up(self) -> None:
        """Pay for Inductor's late imports and its patterns. Autograd must not run: it starts threads."""
        process_state.Probed({"hash": ""}, "", []).adopt()
        mode = FakeTensorMode(shape_env=ShapeEnv())
        with mode:
            x = torch.empty(64, 64, device=f"cuda:{device_facts.STAND_IN}" if self._cuda else "cpu")
        graph = torch.fx.symbolic_trace(lambda x: ((x @ x).softmax(-1) + x,))
        with (
            contextlib.suppress(Exception),
            tracing(TracingContext(mode)),
            torch.no_grad(),
            collecting_less(),
        ):
            compile_fx.compile_fx(graph, [x])
            registered.find()
        device_facts.refused.clear()
        gc.freeze()  # A fork's collector would otherwise touch, and so copy, every page.

    def compile(self, job: Job, send: Send, send_from_fork: Send | None) -> None:
        """The last message is the ending. Without ``send_from_fork``, all happens in this process."""
        assert isinstance(job.build, GraphBuild)
        self._job_key, self._send_from_main, self._send_from_fork = job.key, send, send_from_fork
        self._fork = BackwardFork()
        self._has_code = self._has_entry = False
        self._paddings = dict(job.build.paddings)
        ending = Verdict.BUILT, "", ""
        try:
            with collecting_less():
                self._compile(Reader(job.build.snapshot))
            if not self._has_code:
                raise CompileHereError(NEEDS_NO_CODE)
            if not self._has_entry:
                raise CompileHereError("graph_cannot_be_sent", "AOTAutograd saved no entry")
        except CompileHereError as error:
            ending = Verdict.REJECTED, str(error), error.reason
        except Exception:
            ending = Verdict.REJECTED, traceback.format_exc(), "graph_failed_on_actor"
        if device_facts.refused or "CUDA error" in ending[1]:
            ending = Verdict.REJECTED, f"It needs {device_facts.refused}. {ending[1]}", "graph_needs_gpu"
        self._fork.kill()
        if not self._fork.is_this_process:
            send(("end", ending))

    def _compile(self, reader: Reader) -> None:
        setting = reader.setting()
        if self._cuda is not None and setting.gpu is not None:
            self._cuda.become(setting.gpu)
        setting.probed.adopt()
        with setting.process.restored():
            self._snapshot = snapshot = reader.snapshot()
            with (
                tracing(TracingContext(reader.fake_mode)),
                compile_context(CompileContext(snapshot.graph.meta.get("dynamo_compile_id"))),
                config.patch(_OWN_CACHES),
                torch._functorch.config.patch(_ALL_AT_ONCE),
            ):
                compile_fx.compile_fx(snapshot.graph, snapshot.inputs)

    # What makes sure that the result is the asker's.

    def _start_tracing(self, original: Callable[..., Any], *args: Any) -> Any:
        if self._snapshot is not None and not self._has_traced:
            self._has_traced = True
            own = graph_keys.of_compiler(Compilation(Settings()), args[4], self._cuda is not None)
            if own != self._snapshot.compilers_digest:
                raise CompileHereError("graph_actor_differs", "its compiler is not set up as the asker's")
        return original(*args)

    def _capture(self, original: Callable[..., Any], aot_state: Any, *args: object, **kwargs: object) -> Any:
        """A snapshot does not say how inputs are views of one another, which only matters for a write."""
        tensors = (
            [it for it in self._snapshot.inputs if isinstance(it, torch.Tensor)] if self._snapshot else []
        )
        uses = Counter(it.untyped_storage()._cdata for it in tensors)
        for value, info in zip(aot_state.flat_args, aot_state.fw_metadata.input_info, strict=True):
            if (info.mutates_data or info.mutates_metadata) and uses[value.untyped_storage()._cdata] > 1:
                raise CompileHereError("graph_cannot_be_sent", "it writes to an input that overlaps another")
        return original(aot_state, *args, **kwargs)

    def _inductors_key(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The job's key stands for all that raycompile adds to torch's."""
        key, details = donated_buffers.with_donated(original, *args, **kwargs)
        if self._kind == "backward":  # The look-up comes next.
            self._fork.join()
        return key + self._job_key[:24], details

    # The backward graph's fork.

    def _compile_forward(self, original: Callable[..., Any], graph: Any, *args: object, **kwargs: Any) -> Any:
        self._kind = "inference" if kwargs.get("is_inference") else "forward"
        compile_it = functools.partial(original, graph, *args, **kwargs)
        return self._fork.compile_forward(graph, compile_it) if self._may_fork else compile_it()

    def _generate(self, original: Callable[..., Any], lowering: Any) -> Any:
        self._has_code = True
        if self._may_fork:
            self._fork.before_forward_codegen(lowering.graph_outputs)
        elif self._fork.is_this_process:
            self._fork.before_backward_codegen()
        return original(lowering)

    def _compile_backward(self, original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        self._kind = "backward"
        compiled = original(*args, **kwargs)
        if self._fork.is_this_process:
            os._exit(0)
        self._send(("backward", None))
        return compiled

    @property
    def _may_fork(self) -> bool:
        return self._kind == "forward" and self._send_from_fork is not None

    # What is sent.

    def _send(self, message: tuple[str, object]) -> None:
        send = self._send_from_fork if self._fork.is_this_process else self._send_from_main
        assert send is not None
        send(message)

    def _define_kernel(
        self, original: Callable[..., Any], wrapper: Any, name: str, body: str, *args: Any, **kwargs: Any
    ) -> Any:
        # From torch 2.16 on, a Triton kernel's body is plain code, and the call's arguments are kept apart.
        arguments = getattr(wrapper, "kernel_sources", {}).get(name)
        self._send(("kernel", Kernel(name, f"async_compile.triton{arguments!r}" if arguments else body)))
        return original(wrapper, name, body, *args, **kwargs)

    def _should_pad(self, _original: Any, matmul: str) -> bool:
        pads = self._paddings.get(matmul, padding.guess(matmul))
        self._send(("padding", (matmul, pads)))
        return pads

    def _save_inductors(self, original: Callable[..., None], key: str, content: bytes) -> None:
        if not device_facts.refused:
            original(key, content)
            self._send(("inductor", (key, content)))

    def _save_autograds(self, _original: Any, key: str, content: bytes) -> None:
        self._has_entry = True
        self._send(("autograd", content))

    def _signpost(self, _original: Any, *signpost: Any, **named: Any) -> None:
        if self._snapshot is not None and self._snapshot.is_recorded and "orm" in named["parameters"]:
            self._send(("memory", (self._kind, (named["category"], named["name"], named["parameters"]))))

    def _schedule(
        self, original: Callable[..., None], scheduler: Any, *args: object, **kwargs: object
    ) -> None:
        original(scheduler, *args, **kwargs)
        if self._snapshot is not None and self._snapshot.is_recorded:
            memory_report.estimate_if_not_reordered(scheduler)

    def _hooks(self) -> list[Hook]:
        inductor, aot = "torch._inductor.", "torch._functorch.aot_autograd:"
        autograd_cache = "torch._functorch._aot_autograd.autograd_cache:"
        by_target: dict[str, Callable[..., object]] = {
            aot + "create_aot_state": self._start_tracing,
            aot + "aot_stage1_graph_capture": self._capture,
            autograd_cache + "autograd_cache_key": lambda *_, **__: ("a" + self._job_key, []),
            autograd_cache + "AOTAutogradCache._write_to_local_cache": self._save_autograds,
            inductor + "codecache:compiled_fx_graph_hash": self._inductors_key,
            inductor + "codecache:FxGraphCache._write_to_local_cache": self._save_inductors,
            inductor + "codecache:PyCodeCache.load_by_key_path": _load_module,
            inductor + "compile_fx:compile_fx_forward": self._compile_forward,
            inductor + "compile_fx:compile_fx_backward": self._compile_backward,
            inductor + "graph:GraphLowering.compile_to_module": self._generate,
            inductor + "codegen.wrapper:PythonWrapperCodegen.define_kernel": self._define_kernel,
            inductor + "output_code:CompiledFxGraph.post_compile": _only_note_strides,
            inductor + "output_code:CompiledFxGraph.prepare_for_serialization": cache.drop_environment,
            inductor + "memory:signpost_event": self._signpost,
            inductor + "scheduler:Scheduler.__init__": self._schedule,
            inductor + "async_compile:AsyncCompile.wakeup": lambda *_: None,
            inductor + "async_compile:AsyncCompile.use_process_pool": lambda *_: False,
            inductor + "fx_passes.pad_mm:get_cached_should_pad": self._should_pad,
            inductor + "fx_passes.pad_mm:should_pad_bench_key": lambda _, *args: padding.describe(*args),
        }
        return [Hook(target, (), wrapper) for target, wrapper in by_target.items()]


def _load_module(_original: Any, _cls: Any, key: str, path: str, *args: object, **kwargs: object) -> Any:
    """The graph's own module is the one with constants."""
    if "attrs" not in kwargs and len(args) < 2:
        device_facts.refuse("kernels to load")
    return SimpleNamespace(call=None, __file__=path)


def _only_note_strides(_original: Any, graph: Any, example_inputs: Any, *args: object) -> None:
    """The asker does the rest, such as setting up CUDA graphs, as it loads the graph."""
    set_tracing_context_output_strides(example_inputs, graph)
