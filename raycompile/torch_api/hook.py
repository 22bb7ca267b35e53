"""A hook wraps one of torch's functions, and says what it expects of it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass


class UnsupportedError(Exception):
    """This torch is not what a hook was written for."""


@dataclass(frozen=True, eq=False)
class Hook:
    target: str
    """``module:name`` or ``module:Class.name``."""

    parameters: tuple[str, ...]
    """The names of the target's first parameters: at least those that ``wrapper`` names."""

    wrapper: Callable[..., object]
    """Called in the target's place, with the original function and then that function's arguments."""

    is_optional: bool = False
    """Only some supported versions of torch have the target."""

    def check(self) -> None:
        """Raises UnsupportedError if the target is missing or has other parameters."""
        if (place := self.locate()) is None:
            if not self.is_optional:
                raise UnsupportedError(f"{self.target} is missing")
            return
        attribute = inspect.getattr_static(*place)
        original = getattr(attribute, "__func__", attribute)
        found = tuple(inspect.signature(original).parameters) if callable(original) else None
        if found is None or found[: len(self.parameters)] != self.parameters:
            raise UnsupportedError(f"{self.target} has changed")

    def locate(self) -> tuple[object, str] | None:
        """The module or class that holds the target, and the target's name there."""
        module, _, path = self.target.partition(":")
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, importlib.import_module(module))
            inspect.getattr_static(owner, name)
        except (ImportError, AttributeError):
            return None
        return owner, name

    def install(self) -> None:
        """Wrap the target, around any hook that is on it already."""
        self.check()
        if (place := self.locate()) is None:
            return
        attribute = inspect.getattr_static(*place)
        is_descriptor = isinstance(attribute, (staticmethod, classmethod))
        original = attribute.__func__ if is_descriptor else attribute

        @functools.wraps(original)
        def hooked(*args: object, **kwargs: object) -> object:
            return self.wrapper(original, *args, **kwargs)

        for method in ("cache_clear", "cache_info"):
            if hasattr(original, method):
                setattr(hooked, method, getattr(original, method))
        setattr(*place, type(attribute)(hooked) if is_descriptor else hooked)
        _undo[self] = functools.partial(setattr, *place, attribute)

    def remove(self) -> None:
        """Hooks on one target must be removed from the outermost in."""
        if undo := _undo.pop(self, None):
            undo()


_undo: dict[Hook, Callable[[], None]] = {}


def are_installed(hooks: Iterable[Hook]) -> bool:
    return all(hook in _undo or hook.is_optional for hook in hooks)
