"""``backend="raycompile"``: Inductor's ``compile_fx``, inside a scope in which our hooks act."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from raycompile.client import failures
from raycompile.inductor import hooks, options, scope
from raycompile.inductor.collector import collecting_less
from raycompile.inductor.hook import Hook, UnsupportedError
from raycompile.inductor.sketch import describe, sketch
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.settings import OPTION_PREFIX, Settings, misspelt_variables, resolve

log = logging.getLogger(__name__)
_split_options = options.split


class Backend:
    """What torch finds under the name ``raycompile``. Dynamo compiles again for an unequal backend."""

    __name__ = "raycompile"

    # Stock's wrapper for the latest compile that used CUDA graphs.
    _graphing: ClassVar[Any] = None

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
            Backend._graphing = stock
        named = {"compile_region_name": name} if name else {}
        if not _hooks_are_in(settings):
            return compile_fx(graph, example_inputs, config_patches=stock.config, **named)

        from raycompile.inductor import small_graphs
        from raycompile.inductor.session import Session

        session = Session(settings, stock.config.get("compile_threads"))
        small_graphs.prepare(session, graph, example_inputs, stock.config)

        def inner_compile(*args: Any, **kwargs: Any) -> Any:
            # The backward graph is compiled at the first backward(), on one of autograd's threads.
            with scope.entered(session):
                return compile_fx_inner(*args, **kwargs)

        # A hit in AOTAutograd's cache loads kernels without calling inner_compile.
        with contextlib.closing(session), scope.entered(session), collecting_less():
            return compile_fx(graph, example_inputs, inner_compile, config_patches=stock.config, **named)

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

    It keeps a copy of the options, is equal to any that means the same, and has ``get_compiler_config``.
    """

    compiler_name = backend.__name__
    compiler_fn = backend

    def __init__(self, generic: Any) -> None:
        """``generic`` is the wrapper that torch gives to a backend that it does not know."""
        given = generic.kwargs.get("options", {})
        stock, _ = _split_options(generic.kwargs.get("mode"), given)
        super().__init__(None, stock.config, generic.dynamic)
        self.name = generic.kwargs.get("name")
        self.settings = {name: given[name] for name in given if name.startswith(OPTION_PREFIX)}

    @property
    def kwargs(self) -> dict[str, Any]:
        return {"options": self.config | self.settings, "name": self.name}

    def __call__(self, graph: Any, inputs: Any, *, config_patches: Mapping[str, Any] | None = None) -> Any:
        return backend(graph, inputs, None, {**self.kwargs["options"], **(config_patches or {})}, self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Wrapper) and (self.kwargs, self.dynamic) == (other.kwargs, other.dynamic)


def _optimize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """``torch.compile`` ends with this call, even the one that has just imported this module."""
    generic: Any = kwargs.get("backend")
    if isinstance(generic, torch._TorchCompileWrapper) and isinstance(generic.compiler_fn, Backend):
        with contextlib.suppress(Exception):  # A bad option is raised at the first call, by the backend.
            kwargs["backend"] = Wrapper(generic)
    return original(*args, **kwargs)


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


def _compile_frame(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo traces a frame within this call, for seconds before it calls the backend.

    That is when to start the cluster. ``torch.compile`` itself is too early: it is often a decorator on a
    function that this process never calls.
    """
    frame = dict(zip(_FRAME, args, strict=False)) | kwargs
    wrapper = getattr(frame["compiler_fn"], "_torchdynamo_orig_backend", frame["compiler_fn"])
    is_named = isinstance(getattr(wrapper, "compiler_fn", None), Backend)
    if not is_named and not (
        scope.is_everywhere() and isinstance(wrapper, torch._TorchCompileInductorWrapper)
    ):
        return original(*args, **kwargs)
    try:
        how = wrapper.kwargs if is_named else {}
        stock, settings = (
            _split_options(how.get("mode"), how.get("options")) if is_named else (wrapper, resolve())
        )
    except Exception:  # The backend will meet the same error, at a point where it can be raised.
        return original(*args, **kwargs)
    for name, hint in misspelt_variables():
        counters.warn_once(name, f"ignoring {name}, which is not a setting. {hint}")
    with activity.compiling(describe(frame["code"], frame["locals"]), settings), collecting_less():
        remember = None
        try:
            remember = _warm(stock, settings, frame)
        except Exception:
            log.debug("cannot start the cluster early", exc_info=True)
        compiled = original(*args, **kwargs)
    if remember is not None:
        remember()
    return compiled


def _warm(stock: Any, settings: Settings, frame: Mapping[str, Any]) -> Callable[[], None] | None:
    """Returns what to call once the frame is compiled."""
    from raycompile.inductor.session import Session

    with torch._inductor.config.patch(stock.config):
        session = Session(settings)
        key = repr((settings.namespace_or_user, stock.config, sketch(frame["code"], frame["locals"])))
        session.look_for(key)  # The sidecar starts while the hooks go in.
        if hooks.unsupported() is not None:
            return None
        from raycompile.inductor import graph_hooks

        graph_hooks.warm(session, torch.cuda.is_initialized())
    return session.remember


_FRAME = ("code", "globals", "locals", "builtins", "closure", "compiler_fn")

# Without this hook the cluster starts with the first graph, which is only later.
with contextlib.suppress(UnsupportedError):
    Hook("torch._dynamo.convert_frame:_compile", _FRAME, _compile_frame).prepare()()

# Without this hook torch's generic wrapper stays, which calls the backend just as well.
with contextlib.suppress(UnsupportedError):
    Hook("torch._dynamo:optimize", (), _optimize).prepare()()
