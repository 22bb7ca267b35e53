"""Patches that only change how Inductor spells an operator, as torchao's float8 does for ``maximum``.

Such a function is one f-string of its arguments. It travels as that text, so an actor needs none of its code.
"""

import contextlib
import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from unittest import mock

from torch._inductor.codegen.common import OpOverrides


@dataclass(frozen=True)
class Template:
    """Stands in for such a function. ``text`` is for ``str.format``, with the parameters as its fields."""

    parameters: tuple[str, ...]
    text: str

    def __call__(self, *args: object, **kwargs: object) -> str:
        return self.text.format(**dict(zip(self.parameters, args, strict=False)), **kwargs)


Patch = tuple[type, str, Template]
"""One of Inductor's classes, the name of an operator in it, and that operator's code."""


def capture() -> tuple[Patch, ...]:
    """The patches in force, whether a library has made them or ``applied``, in the same order everywhere."""
    found = (
        (overrides, name, template)
        for overrides in set(_family(OpOverrides))
        for name, value in vars(overrides).items()
        if (template := _template_of(value))
    )
    return tuple(sorted(found, key=place_of))


def place_of(patch: Patch) -> str:
    overrides, name, _ = patch
    return f"{overrides.__module__}.{overrides.__qualname__} {name}"


@contextlib.contextmanager
def applied(patches: tuple[Patch, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for overrides, name, template in patches:
            if _template_of(vars(overrides).get(name)) != template:
                stack.enter_context(mock.patch.object(overrides, name, template, create=True))
        yield


def _family(overrides: type[OpOverrides]) -> Iterator[type]:
    yield overrides
    for child in overrides.__subclasses__():
        if child.__module__.startswith("torch."):
            yield from _family(child)


def _template_of(value: object) -> Template | None:
    if isinstance(value, Template):
        return value
    if not (isinstance(value, staticmethod) and isinstance(function := value.__func__, FunctionType)):
        return None
    is_torchs = str(function.__globals__.get("__name__")).startswith("torch.")
    return None if is_torchs else _read_f_string(function)


def _read_f_string(function: FunctionType) -> Template | None:
    """None unless it only returns an f-string of its arguments, with no conversion or format."""
    code, parts = function.__code__, []
    takes_more = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_kwonlyargcount
    *steps, last = (it for it in dis.get_instructions(code) if it.opname != "RESUME")
    if takes_more or function.__defaults__ or last.opname != "RETURN_VALUE" or not steps:
        return None
    if steps.pop().opname != "BUILD_STRING":
        return None
    for step in steps:
        if step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            parts.append(step.argval.replace("{", "{{").replace("}", "}}"))
        elif step.opname in ("LOAD_FAST", "LOAD_FAST_BORROW"):
            parts.append(f"{{{step.argval}}}")
        elif (step.opname, step.arg) not in (("FORMAT_VALUE", 0), ("FORMAT_SIMPLE", None)):
            return None
    return Template(code.co_varnames[: code.co_argcount], "".join(parts))
