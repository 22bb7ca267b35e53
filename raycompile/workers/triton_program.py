"""Turns the description of a hand-written Triton kernel back into functions."""

import ast
import importlib
import linecache
import operator
import pickle
import textwrap
from collections import defaultdict
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from raycompile.jobs.triton_program import Function, Program, Value, describe


def rebuild(program: Program) -> Any:
    """What ``describe`` was given. Raises RuntimeError if it is not the same here."""
    rebuilder = _Rebuilder(program)
    call = rebuilder.value(program.call)
    for number, function in enumerate(program.functions):
        rebuilder.fill(number, function)
    if describe(call).digest != program.digest:
        raise RuntimeError("the kernel names something of Triton's that the asker has replaced")
    for number, function in enumerate(program.functions):
        rebuilder.value(("function", number)).hash = function.hash
    return call


class _Rebuilder:
    """Functions are made first and get their globals later, since they may name each other."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._functions: dict[int, Any] = {}
        self._scopes: defaultdict[int, dict[str, object]] = defaultdict(dict)
        self._modules: dict[str, ModuleType] = {}

    def value(self, value: Value) -> Any:
        from triton.language import constexpr

        match value:
            case "plain", plain:
                return plain
            case ("tuple" | "list" | "dict") as kind, *items:
                return {"tuple": tuple, "list": list, "dict": dict}[kind](map(self.value, items))
            case "constexpr", inner:
                return constexpr(self.value(inner))
            case "import", module, name:
                return operator.attrgetter(name)(importlib.import_module(module))
            case "library", module, _:
                return importlib.import_module(module)
            case "module", module, members:
                made = self._modules.setdefault(module, ModuleType(module))
                vars(made).update({name: self.value(it) for name, it in members})
                return made
            case "function", number:
                if number not in self._functions:
                    self._functions[number] = self._function(self._program.functions[number])
                return self._functions[number]
            case "pickle", pickled:
                return pickle.loads(pickled)
            case "object", kind, state:
                vars(made := object.__new__(self.value(kind))).update(self.value(state))
                return made
        raise ValueError(f"unknown kind of value {value[0]!r}")

    def fill(self, number: int, described: Function) -> None:
        function = self.value(("function", number)).fn
        function.__globals__.update({name: self.value(it) for name, it in described.globals})
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, value in described.closure:
            cells[name].cell_contents = self.value(value)

    def _function(self, described: Function) -> Any:
        code, scope = _code(described), self._scopes[described.scope]
        scope["__name__"] = described.module
        function = FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))
        function.__defaults__, function.__kwdefaults__, function.__annotations__ = self.value(
            described.signature
        )
        function.__module__, function.__qualname__ = described.module, described.qualified_name
        # Triton reads the source through linecache, and its hash covers the number of the first line.
        lines = ["\n"] * (described.first_line - 1) + list(described.lines)
        linecache.cache[described.path] = (0, None, lines, described.path)
        try:
            jit = self.value(described.kind)(function)
        finally:
            del linecache.cache[described.path]
        jit._unsafe_update_src(described.source)
        if described.noinline is not None:
            jit.noinline = described.noinline
        return jit


def _code(described: Function) -> CodeType:
    """The function is compiled within another that has its free variables. Neither is run."""
    outer = f"def outer({', '.join(name for name, _ in described.closure)}): pass"
    module, (definition,) = ast.parse(outer), ast.parse(textwrap.dedent("".join(described.lines))).body
    module.body[0].body = [definition]  # type: ignore[attr-defined]
    code = compile(module, described.path, "exec", dont_inherit=True)
    for name in ("outer", definition.name):  # type: ignore[attr-defined]
        code = next(it for it in code.co_consts if isinstance(it, CodeType) and it.co_name == name)
    return code.replace(co_firstlineno=described.first_line)
