"""A hand-written Triton kernel with all that it names, as plain data. It needs no module of the user's.

Triton's own hash misses some of that, such as ``exp = libdevice.fast_expf`` or a global dtype. The digest
of a Program has it all. ``workers/triton_program.py`` turns a Program back into functions.
"""

import ast
import enum
import functools
import inspect
import operator
import pickle
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple

from raycompile.system import digests

Value = tuple[Any, ...]
"""A word for its kind, as ``_Describer.value`` has them, and its parts."""

_PLAIN = (type(None), type(...), bool, int, float, str, bytes)


class CannotSendError(Exception):
    """The kernel names something that a worker would not have."""


class Function(NamedTuple):
    """One function under ``triton.jit`` or ``triton.constexpr_function``."""

    path: str
    """Where the asker has its file. It only goes into line info."""
    first_line: int
    lines: tuple[str, ...]
    source: str
    """What Triton compiles, which a library may have edited."""
    hash: str
    """In Triton 3.6 it depends on which kernel a process has hashed first, so a worker adopts it."""
    module: str
    qualified_name: str
    scope: int
    """Functions with the same number share their globals."""
    kind: Value
    noinline: object
    signature: Value
    """Its defaults, its defaults by keyword and its annotations."""
    globals: tuple[tuple[str, Value], ...]
    closure: tuple[tuple[str, Value], ...]


class Program(NamedTuple):
    functions: tuple[Function, ...]
    call: Value
    """What ``describe`` was given."""

    @property
    def digest(self) -> str:
        """The same wherever the files are."""
        return digests.short(([it._replace(path="", hash="") for it in self.functions], self.call))


def describe(call: object) -> Program:
    """``call`` holds a kernel and its arguments, in tuples and dictionaries. Raises CannotSendError."""
    described = (describer := _Describer()).value(call, ())
    return Program(tuple(describer.functions[n] for n in range(len(describer.functions))), described)


def _is_on_workers(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package == "triton" or package in sys.stdlib_module_names


@functools.lru_cache(1024)
def _names_in(source: str) -> tuple[list[str], list[str]]:
    """Those that a function reads, and the attributes that it takes of anything."""
    nodes = list(ast.walk(ast.parse(source)))
    names = {it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Load)}
    return sorted(names), sorted({it.attr for it in nodes if isinstance(it, ast.Attribute)})


@functools.cache
def _dtype_names() -> dict[int, str]:
    from triton.language import core

    return {id(it): name for name, it in vars(core).items() if isinstance(it, core.dtype)}


class _Describer:
    def __init__(self) -> None:
        self.functions: dict[int, Function] = {}
        self._numbers: dict[int, int] = {}
        self._scopes: dict[int, int] = {}
        self._open_modules: list[ModuleType] = []

    def value(self, value: Any, attributes: Iterable[str]) -> Value:
        """Of a module, only these ``attributes`` count."""
        from triton.language import constexpr
        from triton.runtime.jit import JITCallable

        kind = type(value)
        if kind in _PLAIN:
            return "plain", value
        if kind in (tuple, list):
            return kind.__name__, *(self.value(it, attributes) for it in value)
        if kind is dict:
            return "dict", *(self.value(it, attributes) for it in value.items())
        if kind is constexpr:
            return "constexpr", self.value(value.value, attributes)
        if isinstance(value, ModuleType):
            return self._module(value, attributes)
        if id(value) in _dtype_names():  # A kernel may compare these with `is`.
            return "import", "triton.language.core", _dtype_names()[id(value)]
        if name := _importable_name(value):
            return "import", *name
        if isinstance(value, JITCallable) and _is_on_workers(kind.__module__):
            return "function", self._function(value)
        if _is_on_workers(kind.__module__) and isinstance(value, enum.Enum):
            return "pickle", pickle.dumps(value)
        if kind.__module__.startswith("triton.") and hasattr(value, "__dict__") and not callable(value):
            return "object", self.value(kind, ()), self.value(dict(vars(value)), attributes)
        raise CannotSendError(f"it names {getattr(value, '__qualname__', f'a {kind.__qualname__}')}")

    def _module(self, module: ModuleType, attributes: Iterable[str]) -> Value:
        """A worker imports one of Triton's, and checks that what the kernel takes of it is the same there."""
        self._open_modules.append(module)
        members = []
        for name in attributes:
            member = vars(module).get(name, module)
            is_module = isinstance(member, ModuleType)
            # Which modules a library's modules have imported so far differs between processes.
            is_foreign = is_module and _is_on_workers(module.__name__) and not _is_language(member)
            if not is_foreign and not any(member is it for it in self._open_modules):
                members.append((name, self.value(member, attributes)))
        self._open_modules.pop()
        return "library" if _is_on_workers(module.__name__) else "module", module.__name__, tuple(members)

    def _function(self, jit: Any) -> int:
        if id(jit) in self._numbers:
            return self._numbers[id(jit)]
        self._numbers[id(jit)] = number = len(self._numbers)
        function, (names, attributes) = jit.fn, _names_in(jit.src)
        if getattr(jit, "_repr", None) is not None or hasattr(function, "__wrapped__"):
            raise CannotSendError(f"{function.__qualname__} has a `repr` or a wrapper")
        # Hashing also finds the globals that Triton reads although Python would take them for locals.
        own_hash = jit.cache_key
        code, read_by_triton = function.__code__, {name for name, _ in jit.used_global_vals}
        own = {*code.co_freevars, *({*code.co_varnames, *code.co_cellvars} - read_by_triton)}
        scope, outer, self._open_modules = function.__globals__, self._open_modules, []
        closure = inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
        self.functions[number] = Function(
            path=code.co_filename,
            first_line=jit.starting_line_number,
            lines=tuple(jit.raw_src),
            source=jit.src,
            hash=own_hash,
            module=function.__module__,
            qualified_name=function.__qualname__,
            scope=self._scopes.setdefault(id(scope), len(self._scopes)),
            kind=self.value(type(jit), ()),
            noinline=getattr(jit, "noinline", None),
            signature=self.value(
                (function.__defaults__, function.__kwdefaults__, _annotations(function)), ()
            ),
            globals=tuple(
                (it, self.value(scope[it], attributes)) for it in names if it in scope and it not in own
            ),
            closure=tuple((name, self.value(it, attributes)) for name, it in closure.items()),
        )
        self._open_modules = outer
        return number


def _is_language(module: ModuleType) -> bool:
    return module.__name__.startswith("triton.language")


def _annotations(function: Any) -> dict[str, object]:
    """A worker takes the kernel's signature as the asker has worked it out, so only ``constexpr`` matters."""
    return {name: "constexpr" for name, it in function.__annotations__.items() if "constexpr" in str(it)}


def _importable_name(value: Any) -> tuple[str, str] | None:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if isinstance(name, str) and module in sys.modules and _is_on_workers(module):
        try:
            return (module, name) if operator.attrgetter(name)(sys.modules[module]) is value else None
        except AttributeError:
            return None
    return None
