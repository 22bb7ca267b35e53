"""The state that the backend was called in, for work on its graph that outlasts that call."""

import contextlib
from collections.abc import Iterator

import torch
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch.utils._python_dispatch import _disable_current_modes

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.graph.process_state import ProcessState
from raycompile.system.gc_thresholds import collecting_less


class CallContext:
    """Make it within the backend's call, with Inductor's options in force."""

    def __init__(self, compilation: Compilation, region_name: str | None = None) -> None:
        self.compilation = compilation

        self.region_name = region_name
        """The ``name`` that ``torch.compile`` was given."""

        self.state = ProcessState.capture()
        outer = TracingContext.get()
        self.fake_mode, self._symbolic_contexts = outer.fake_mode, outer.tensor_to_context
        self.compile_id = CompileContext.current_compile_id()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def new_tracing_context(self) -> TracingContext:
        """Inductor keeps facts about one graph in it. The fake mode is shared, so guards reach Dynamo."""
        own = TracingContext(self.fake_mode)
        own.tensor_to_context = self._symbolic_contexts
        return own

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with (
            without_function_modes(),
            _disable_current_modes(),
            self.state.restored(),
            contextlib.nullcontext() if self._gpu is None else torch.cuda.device(self._gpu),
            tracing(self.new_tracing_context()),
            compile_context(CompileContext(self.compile_id)),
            context.entered(self.compilation),
            collecting_less(),
        ):
            yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Dynamo has traced them into the graph already."""
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield
