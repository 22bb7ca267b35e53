"""A hook wraps one of torch's functions, and says what it expects of it."""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Wrapper = Callable[..., Any]
"""Takes the original function, and then that function's arguments."""


class UnsupportedError(Exception):
    """This torch is not what a hook was written for."""


@dataclass(frozen=True)
class Hook:
    target: str
    """``module:name`` or ``module:Class.name``."""

    parameters: tuple[str, ...]
    """The target's first parameters."""

    wrapper: Wrapper

    is_optional: bool = False
    """Only some supported versions have the target."""

    def prepare(self) -> Callable[[], None]:
        """Check the target, and return what puts the hook in."""
        module, _, path = self.target.partition(":")
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, importlib.import_module(module))
            attribute = inspect.getattr_static(owner, name)
        except (ImportError, AttributeError) as error:
            if self.is_optional:
                return lambda: None
            raise UnsupportedError(f"{self.target} is missing") from error

        original = getattr(attribute, "__func__", attribute)
        found = tuple(inspect.signature(original).parameters) if callable(original) else None
        if found is None or found[: len(self.parameters)] != self.parameters:
            raise UnsupportedError(f"{self.target} has changed")
        return functools.partial(self._put_in, owner, name)

    def _put_in(self, owner: object, name: str) -> None:
        attribute = inspect.getattr_static(owner, name)  # Another hook may be on it by now.
        is_descriptor = isinstance(attribute, (staticmethod, classmethod))
        original = attribute.__func__ if is_descriptor else attribute

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, *args, **kwargs)

        for method in ("cache_clear", "cache_info"):
            if hasattr(original, method):
                setattr(hooked, method, getattr(original, method))
        setattr(owner, name, type(attribute)(hooked) if is_descriptor else hooked)
