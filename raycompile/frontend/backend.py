"""``backend="raycompile"``: what torch finds under that name, and the hooks that it needs on Dynamo."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch.fx import GraphModule

from raycompile.client import failures
from raycompile.compilation import context, marks
from raycompile.compilation.compilation import Compilation
from raycompile.frontend import features
from raycompile.frontend.options import split_options
from raycompile.frontend.warmup import head_start
from raycompile.frontend.warmup.frame_key import describe, frame_key
from raycompile.frontend.warmup.moments import Warmup, current_gpu, tracing
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.settings import OPTION_PREFIX, Settings, misspelt_variables, resolve
from raycompile.system.gc_thresholds import collecting_less
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.types import StockWrapper

log = logging.getLogger(__name__)


class Backend:
    """What torch finds under the name ``raycompile``. Dynamo compiles again for an unequal backend."""

    __name__ = "raycompile"

    # Stock's wrapper for the latest compile that used CUDA graphs.
    _graphing: ClassVar[StockWrapper | None] = None

    def __call__(
        self,
        graph: GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, object] | None = None,
        name: str | None = None,
    ) -> Any:
        stock, settings = split_options(mode, options)
        if stock.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs):
            Backend._graphing = stock
        if not _hooks_are_in(settings):
            from torch._inductor.compile_fx import compile_fx

            named = {"compile_region_name": name} if name else {}
            return compile_fx(graph, example_inputs, config_patches=stock.config, **named)

        from raycompile.frontend import pipeline

        return pipeline.compile_graph(graph, example_inputs, settings, stock.config, name)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        if Backend._graphing is not None:
            Backend._graphing.reset()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend)

    def __hash__(self) -> int:
        return hash(Backend)


backend = Backend()


class Wrapper(torch._TorchCompileInductorWrapper):  # type: ignore[misc]
    """One call of ``torch.compile``. It is stock Inductor's wrapper, so that torch treats it the same.

    It keeps a copy of the options, and is equal to any that means the same.
    """

    compiler_name = backend.__name__
    compiler_fn = backend

    def __init__(self, generic: Any) -> None:
        """``generic`` is the wrapper that torch gives to a backend that it does not know."""
        given = generic.kwargs.get("options", {})
        stock, settings = split_options(generic.kwargs.get("mode"), given)
        head_start.request(settings)
        super().__init__(None, stock.config, generic.dynamic)
        self.name = generic.kwargs.get("name")
        self.settings = {name: given[name] for name in given if name.startswith(OPTION_PREFIX)}

    @property
    def kwargs(self) -> dict[str, Any]:
        return {"options": self.config | self.settings, "name": self.name}

    def __call__(
        self, graph: GraphModule, inputs: Any, *, config_patches: Mapping[str, Any] | None = None
    ) -> Any:
        return backend(graph, inputs, None, {**self.kwargs["options"], **(config_patches or {})}, self.name)

    def get_compiler_config(self) -> dict[str, Any]:
        """Stock's imports all of Inductor for this. We do that later, while the cluster is starting."""
        with torch._inductor.config.patch(self.config):
            return torch._inductor.config.get_config_copy()  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wrapper) and (self.kwargs, self.dynamic) == (other.kwargs, other.dynamic)


def _optimize(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """``torch.compile`` ends with this call, even the one that has just imported this module."""
    generic: Any = kwargs.get("backend")
    if isinstance(generic, torch._TorchCompileWrapper) and isinstance(generic.compiler_fn, Backend):
        with contextlib.suppress(Exception):  # A bad option is raised at the first call, by the backend.
            kwargs["backend"] = Wrapper(generic)
    return original(*args, **kwargs)


def serve_inductor() -> None:
    head_start.request(settings := resolve())
    if _hooks_are_in(settings):
        context.set_enabled(True)


def _hooks_are_in(settings: Settings) -> bool:
    """Install the hooks, and count each feature that this torch does not allow."""
    with collecting_less():  # The first call imports Inductor.
        installation = features.install()
    for feature, cause in installation.missing.items():
        if feature.builds_kernels and not settings.fallback:
            raise failures.without_fallback(cause)
        reason = "unsupported_torch" + ("" if feature.name == features.CORE else f":{feature.name}")
        counters.add_reason(reason)
        counters.warn_once(reason, f"{feature.without_it}, because {cause}")
    return installation.has_core


def _compile_frame(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Dynamo traces a frame within this call, for seconds before it calls the backend.

    That is when this process joins the cluster. ``torch.compile`` itself is too early for that: it is often a
    decorator on a function that this process never calls.
    """
    frame: dict[str, Any] = dict(zip(_FRAME, args, strict=False)) | kwargs
    wrapper = _wrapper_behind(frame["compiler_fn"])
    is_named = isinstance(getattr(wrapper, "compiler_fn", None), Backend)
    if not is_named and not (
        context.is_enabled() and isinstance(wrapper, torch._TorchCompileInductorWrapper)
    ):
        return original(*args, **kwargs)
    try:
        how = wrapper.kwargs if is_named else {}
        stock, settings = (
            split_options(how.get("mode"), how.get("options")) if is_named else (wrapper, resolve())
        )
    except Exception:  # The backend will meet the same error, at a point where it can be raised.
        return original(*args, **kwargs)
    for name, hint in misspelt_variables():
        counters.warn_once(name, f"ignoring {name}, which is not a setting. {hint}")
    graph_breaks = torch._dynamo.exc.Unsupported, torch._dynamo.exc.SkipFrame
    with (
        activity.compiling(describe(frame["code"], frame["locals"]), settings, graph_breaks),
        collecting_less(),
    ):
        compilation = Compilation(settings, stock.config.get("compile_threads"))
        with marks.noting_first_compile(settings, compilation.store):
            warmup = _warm(compilation, stock, frame)
            with context.bound(tracing, warmup), _with_stored_sizes(settings):
                try:
                    compiled = original(*args, **kwargs)
                finally:
                    if warmup is not None:
                        warmup.as_the_frame_ends()
    if warmup is not None and warmup.mark is not None:
        warmup.mark.set()
    return compiled


def _wrapper_behind(compiler: Any) -> Any:
    """Within a DDP model, Dynamo is given a method of its own splitter, which holds the backend."""
    compiler = getattr(getattr(compiler, "__self__", None), "backend_compile_fn", compiler)
    return getattr(compiler, "_torchdynamo_orig_backend", compiler)


def _with_stored_sizes(settings: Settings) -> contextlib.AbstractContextManager[None]:
    if torch.compiler.config.job_id is None or not features.install().has(features.DYNAMIC_SIZES):
        return contextlib.nullcontext()
    from raycompile.frontend import dynamic_sizes

    return dynamic_sizes.kept_in_store(settings)


def _warm(compilation: Compilation, stock: StockWrapper, frame: Mapping[str, Any]) -> Warmup | None:
    try:
        key = stock.config, frame_key(frame["code"], frame["locals"])
        warmup = Warmup(
            compilation, marks.look_for(compilation.settings, compilation.store, key), stock.config
        )
    except Exception:
        log.debug("cannot start the cluster early", exc_info=True)
        return None
    warmup.before_tracing(gpu := current_gpu())
    if not features.install().has_core:
        return None
    warmup.with_inductor_imported(gpu is not None)
    warmup.as_tracing_begins()
    return warmup


_FRAME = ("code", "globals", "locals", "builtins", "closure", "compiler_fn")

EARLY_HOOKS = {
    features.FRAME_WARMUP: Hook("torch._dynamo.convert_frame:_compile", _FRAME, _compile_frame),
    features.STOCK_WRAPPER: Hook("torch._dynamo:optimize", (), _optimize),
}
for feature_and_hook in EARLY_HOOKS.items():
    features.install_early(*feature_and_hook)
