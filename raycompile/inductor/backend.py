"""``backend="raycompile"``: Inductor's ``compile_fx``, inside a scope in which our hooks act."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from raycompile.client import failures
from raycompile.inductor import hooks, options, scope
from raycompile.inductor.collector import collecting_less
from raycompile.inductor.hook import Hook, UnsupportedError
from raycompile.report.counters import counters
from raycompile.settings import Settings, resolve

log = logging.getLogger(__name__)
_split_options = options.split


class Backend:
    __name__ = "raycompile"

    def __init__(self) -> None:
        self._graphing: Any = None

    def __call__(
        self,
        graph: Any,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Any:
        from torch._inductor.compile_fx import compile_fx, compile_fx_inner

        stock, settings = _split_options(mode, options)
        if stock.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs):
            self._graphing = stock
        named = {"compile_region_name": name} if name else {}
        if not _hooks_are_in(settings):
            return compile_fx(graph, example_inputs, config_patches=stock.config, **named)

        from raycompile.inductor.session import Session

        session = Session(settings, stock.config.get("compile_threads"))

        def inner_compile(*args: Any, **kwargs: Any) -> Any:
            # The backward graph is compiled at the first backward(), on one of autograd's threads.
            with scope.entered(session):
                return compile_fx_inner(*args, **kwargs)

        # A hit in AOTAutograd's cache loads kernels without calling inner_compile.
        with contextlib.closing(session), scope.entered(session), collecting_less():
            return compile_fx(graph, example_inputs, inner_compile, config_patches=stock.config, **named)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        if self._graphing is not None:
            self._graphing.reset()


backend = Backend()


def serve_inductor() -> None:
    if _hooks_are_in(resolve()):
        scope.set_everywhere(True)


def _hooks_are_in(settings: Settings) -> bool:
    if (cause := hooks.unsupported()) is None:
        return True
    if not settings.fallback:
        raise failures.without_fallback(cause)
    counters.add_reason("unsupported_torch")
    counters.warn_once("unsupported_torch", f"compiling as stock Inductor does, because {cause}")
    return False


def _tracing_starts(
    original: Callable[..., None], graph: Any, code_options: Any, compiler_fn: Any, *args: Any, **kwargs: Any
) -> None:
    """Dynamo makes an OutputGraph as it starts on a frame, seconds before it calls the backend.

    That is when to start the cluster. ``torch.compile`` itself is too early: it is often a decorator on a
    function that this process never calls.
    """
    wrapper = getattr(compiler_fn, "_torchdynamo_orig_backend", compiler_fn)
    try:
        if getattr(wrapper, "compiler_fn", None) is backend:
            _warm(*_split_options(wrapper.kwargs.get("mode"), wrapper.kwargs.get("options")))
        elif scope.is_everywhere() and isinstance(wrapper, torch._TorchCompileInductorWrapper):
            _warm(wrapper, resolve())
    except Exception:  # The backend will meet the same error, at a point where it can be raised.
        log.debug("cannot start the cluster early", exc_info=True)
    original(graph, code_options, compiler_fn, *args, **kwargs)


def _warm(stock: Any, settings: Settings) -> None:
    if hooks.unsupported() is None:
        from raycompile.inductor import graph_hooks
        from raycompile.inductor.session import WIDE_TUNING, Session

        session = Session(settings, stock.config.get("compile_threads"))
        will_tune = session.is_tuning_widely or any(map(stock.config.get, WIDE_TUNING))
        graph_hooks.warm(session, torch.cuda.is_initialized(), will_tune)


# Without this hook the cluster starts with the first graph, which is only later.
with contextlib.suppress(UnsupportedError):
    Hook(
        "torch._dynamo.output_graph:OutputGraph.__init__",
        ("self", "code_options", "compiler_fn"),
        _tracing_starts,
    ).prepare()()
