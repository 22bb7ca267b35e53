"""A digest of the user's code, with the values that it can reach: closures, defaults, globals and attributes.

torch's own code is known by name, since its build is in every key.
"""

import dis
import enum
import functools
import hashlib
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

_IMPORTED_BY_TORCH = ("torchgen", "triton", "sympy", "numpy", "filelock", "tqdm", "dill", "typing_extensions")
_KERNEL_LIBRARIES = ("cutlass", "cutlass_library", "cutlass_cppgen", "ck4inductor", "flydsl")

STOCK = {"torch", "raycompile", "_raycompile_enable", "pybind11_builtins", *sys.stdlib_module_names}
STOCK |= {*_IMPORTED_BY_TORCH, *_KERNEL_LIBRARIES}
"""The packages whose code is not the user's."""

_MOST_VALUES = 20_000
_MOST_ELEMENTS = 4096

_PLAIN = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, re.Pattern, PurePath),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)

# Code that uses one of these names reads what no walk through its objects can see.
_OUTSIDE_STATE = {"environ", "getenv", "open", "read_text", "read_bytes", "get_rank", "get_world_size"}
_OUTSIDE_STATE |= {"eval", "exec", "globals", "import_module", "__import__"}


class NoKeyError(Exception):
    """No key can cover this graph, so it is neither looked for in the store nor put there."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason


class Fingerprint(NamedTuple):
    digest: str

    unknown: str | None
    """The first thing that the code can reach and the digest does not cover."""


def is_users_module(name: str | None) -> bool:
    return name is not None and name.partition(".")[0] not in STOCK and not name.startswith("namedtuple_")


def is_users_code(value: object) -> bool:
    """Whether it is a function or class from outside torch. That may be the user's, or a library's."""
    if type(value) is FunctionType:
        return is_users_module(value.__globals__.get("__name__"))  # functools.wraps copies __module__.
    is_named = issubclass(type(value), (type, BuiltinFunctionType))
    return is_named and is_users_module(value.__module__)


def closure_of(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield None


def fingerprint(value: object) -> Fingerprint:
    """It is the same in every process that has the same code and values, wherever their files are."""
    digest, walk = hashlib.sha256(), _Walk()
    pending = [value]
    while pending and len(walk.seen) < _MOST_VALUES:
        label, parts = walk.describe(pending.pop())
        pending += (parts := list(parts))
        digest.update(repr((label, len(parts))).encode())
    return Fingerprint(digest.hexdigest(), f"more than {_MOST_VALUES:,} values" if pending else walk.unknown)


def check_covered(fingerprints: list[tuple[str, Fingerprint]]) -> None:
    for place, (_, unknown) in fingerprints:
        if unknown is not None:
            raise NoKeyError("graph_key_unknown", f"no key can cover {unknown}, for {place}")


class _Walk:
    def __init__(self) -> None:
        self.unknown: str | None = None

        # By id: the order in which it was met. The value is held so that no other can get its id.
        self.seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> tuple[object, Iterable[object]]:
        """A plain label for ``value``, and the values that belong to it."""
        if isinstance(value, _PLAIN):
            return repr(value), ()
        if isinstance(value, _OPERATORS):
            return str(value), ()
        if type(value) is tuple:  # Python shares equal constant tuples at will, so their ids say nothing.
            return "tuple", value
        if id(value) in self.seen:
            return self.seen[id(value)][0], ()
        self.seen[id(value)] = len(self.seen), value
        match value:
            case FunctionType():
                return self._function(value)
            case CodeType():
                shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames
                handlers = getattr(value, "co_exceptiontable", b"")
                return (value.co_code, value.co_names, shape, handlers), value.co_consts
            case type() if is_users_code(value):
                members = {name: it for name, it in vars(value).items() if name not in _BOOKKEEPING}
                return value.__qualname__, [value.__bases__, *members.items()]
            case type() | BuiltinFunctionType() if not is_users_code(value):
                return (value.__module__, value.__qualname__), ()
            case ModuleType():
                return value.__name__, ()  # `_globals_of` adds the attributes that a function names.
            case MethodType():
                return "method", [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return type(value).__name__, [value.__func__]
            case property():
                return "property", [value.fget, value.fset]
            case functools.partial():
                return "partial", [value.func, value.args, *value.keywords.items()]
            case enum.Enum():
                return value.name, [type(value).__qualname__, value.value]
            case torch.Tensor():
                return self._tensor(value), ()
            case logging.Logger():
                return "logger", ()
        return self._object(value)

    def _function(self, function: FunctionType) -> tuple[object, Iterable[object]]:
        if not is_users_code(function):
            return (function.__globals__.get("__name__"), function.__code__.co_name), closure_of(function)
        defaults = function.__defaults__, *(function.__kwdefaults__ or {}).items()
        attributes = tuple(vars(function).items())
        code = function.__code__
        return "function", [code, defaults, attributes, *closure_of(function), *self._globals_of(function)]

    def _globals_of(self, function: FunctionType) -> Iterator[tuple[str, object]]:
        instructions = [it for code in _nested(function.__code__) for it in dis.get_instructions(code)]
        names = dict.fromkeys(it.argval for it in instructions if it.opcode in dis.hasname)
        if outside := _OUTSIDE_STATE.intersection(names):
            self._cannot_cover(f"what {function.__qualname__} reads with {min(outside)}")
        modules = [it for it in closure_of(function) if isinstance(it, ModuleType)]
        for name in dict.fromkeys(it.argval for it in instructions if it.opname == "IMPORT_NAME"):
            if is_users_module(name):  # Whether it is loaded yet, and what it holds, depends on the run.
                self._cannot_cover(f"the module {name!r}, which {function.__qualname__} imports")
        for name in dict.fromkeys(it.argval for it in instructions if it.opname == "LOAD_GLOBAL"):
            if name in function.__globals__:
                yield name, (value := function.__globals__[name])
                modules += [value] if isinstance(value, ModuleType) else []
        for module in modules:  # It grows, for a name such as package.module.function.
            if is_users_module(module.__name__):
                for name in filter(vars(module).__contains__, names):
                    yield name, (value := vars(module)[name])
                    modules += [value] if isinstance(value, ModuleType) and value not in modules else []

    def _tensor(self, tensor: Any) -> object:
        form = tuple(map(str, tensor.shape)), tensor.dtype, tensor.device.type
        if torch._subclasses.fake_tensor.is_fake(tensor) or tensor.is_meta:
            return form
        if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.numel() > _MOST_ELEMENTS:
            return self._cannot_cover("a tensor's content")
        with torch.utils._python_dispatch._disable_current_modes():
            return form, tensor.tolist()

    def _object(self, value: Any) -> tuple[object, Iterable[object]]:
        kind = type(value)
        if not is_users_code(kind) and (id(value) in self._torchs_globals or kind.__module__ == "typing"):
            return "one of torch's globals", ()
        if isinstance(value, (set, frozenset)) and all(isinstance(it, _PLAIN + _OPERATORS) for it in value):
            return sorted(map(repr, value)), ()
        if kind in (list, dict):
            return kind.__name__, value.items() if kind is dict else value
        if hasattr(value, "__wrapped__") and not is_users_code(kind):  # Such as functools.cache.
            return kind.__name__, [value.__wrapped__]
        try:
            # What pickle would save. It refuses an object whose state is in C.
            make, arguments, state, items, pairs = (*value.__reduce_ex__(2), None, None, None)[:5]
        except Exception:
            return self._cannot_cover(f"an object of type {kind.__module__}.{kind.__qualname__}"), ()
        attributes = getattr(value, "__dict__", None)  # Its class may leave some out of the state.
        return "object", [kind, make, arguments, state, attributes, *(items or ()), *(pairs or ())]

    @functools.cached_property
    def _torchs_globals(self) -> set[int]:
        """Its tables fill up as it compiles. What the user has put into them is found elsewhere."""
        modules: Mapping[str, object] = dict(sys.modules)
        namespaces = (
            getattr(modules[name], "__dict__", {}) for name in modules if name.startswith("torch._")
        )
        return {id(value) for namespace in namespaces for value in list(namespace.values())}

    def _cannot_cover(self, what: str) -> str:
        self.unknown = self.unknown or what
        return "unknown"


# What Python itself puts into a class.
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__annotations__"}
_BOOKKEEPING |= {"_abc_impl", "__dataclass_fields__", "__dataclass_params__", "__orig_bases__"}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
