"""Finds the code that this process has added to torch's compiler, and that no key of torch's covers.

That is lowerings, decompositions, patterns, sharding rules, code generators, patches of Inductor and
AOTAutograd themselves, and replaced methods of ``Tensor`` or functions of ``torch``, which tracing calls.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, GetSetDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch._inductor import config, decomposition, lowering, select_algorithm
from torch._inductor.codegen import common
from torch._inductor.pattern_matcher import PatternEntry, PatternMatcherPass
from torch._inductor.virtualized import V
from torch._library.utils import get_layout_constraint_tag

from raycompile.graph import op_templates
from raycompile.graph.caching.fingerprint import (
    Fingerprint,
    check_covered,
    closure_of,
    fingerprint,
    is_users_code,
)
from raycompile.torch_api.hook import Hook

COLLECTIVES = frozenset(
    ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem")
)
_TORCHS_NAMESPACES = COLLECTIVES | {
    *("aten", "prim", "prims", "rngprims", "debugprims", "inductor", "higher_order", "profiler", "streams"),
    *("mkl", "mkldnn", "onednn", "quantized", "_quantized", "quantized_decomposed", "flex_lib", "fsdp"),
    *("_native", "coor", "mempool", "export"),
}

_COMPILER_PACKAGES = ("torch._inductor", "torch._functorch", "torch._decomp")
_GENERATED_MODULES = "torch._inductor.runtime.compile_tasks."
_WRAPPER_DEPTH = 3

# vLLM replaces these for each graph, to see its key and to keep its fake mode. Neither makes any code.
_HARMLESS_PATCHES = (
    "torch._functorch._aot_autograd.autograd_cache autograd_cache_key",
    "torch._inductor.standalone_compile FakeTensorMode",
)

# Libraries often replace these methods of Tensor, and tracing computes nothing with them.
_UNTRACED = {"__repr__", "__str__", "__format__", "__reduce_ex__", "__deepcopy__", "__array__", "numpy"}

# Most of what a module or class holds. A scan passes them over at once.
_DATA = {type(None), bool, int, str, tuple, list, dict, property, ModuleType, GetSetDescriptorType}

# Wrappers that keep what they wrap.
_FROZEN = {FunctionType, MethodType, staticmethod, classmethod, functools._lru_cache_wrapper}

# By id: what is known to hold none of the user's code. The value is held so that no other can get its id.
_cleared: dict[int, object] = {}

# The operators that had no lowering until a graph used them.
_implicit_fallbacks: set[object] = set()


class Addition(NamedTuple):
    place: str
    code: object


def is_users_operator(target: object) -> bool:
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name.partition("::")[0] not in _TORCHS_NAMESPACES
    return isinstance(target, torch._ops.OpOverload) and target.namespace not in _TORCHS_NAMESPACES


def find() -> list[Addition]:
    """All that a graph of torch's own operators could reach and an actor lacks, in a fixed order."""
    common.init_backend_registration()
    found = [
        Addition(f"{label} {name}", value)
        for label, table in _tables()
        for name, value in list(table.items())
        if type(value) not in _DATA
        and id(value) not in _cleared
        and holds_users_code(value)
        and not is_users_operator(name)
    ]
    left_out = {*_HARMLESS_PATCHES, *map(op_templates.place_of, op_templates.capture())}
    return sorted((it for it in found if it.place not in left_out), key=lambda it: it.place)


def patched_callee(function: object) -> str | None:
    """A function of torch's that the user has replaced, and that this one may call, however indirectly."""
    places = (torch, torch.nn.functional, torch.functional, torch.Tensor)
    seen, left = set[str](), [function]
    while left:
        if not isinstance(caller := left.pop(), FunctionType):
            continue
        for name in set(caller.__code__.co_names) - seen:
            seen.add(name)
            for callee in (vars(it)[name] for it in places if callable(vars(it).get(name))):
                if (
                    is_users_code(callee)
                    or is_users_code(type(callee))
                    or isinstance(callee, functools.partial)
                ):
                    return name
                left.append(callee)
    return None


def renamed_functions() -> list[tuple[str, str]]:
    """Shows where one of torch's functions stands in for another, as after ``Tensor.sin = Tensor.cos``."""
    tables = (*(table for _, table in _traced_functions()), vars(torch.nn.functional))
    return sorted(
        (name, own_name)
        for table in tables
        for name, value in list(table.items())
        if callable(value) and (own_name := getattr(value, "__name__", type(value).__name__)) != name
    )


def _traced_functions() -> Iterator[tuple[str, Mapping[str, object]]]:
    """What ``Tensor`` and ``torch`` now have under the names of operators."""
    methods = {
        name: value
        for name, value in vars(torch.Tensor).items()
        if (name.startswith("__") or hasattr(torch._C.TensorBase, name)) and name not in _UNTRACED
    }
    yield "Tensor's", methods
    yield "torch's", {name: vars(torch).get(name) for name in _operator_names()}


@functools.cache
def _operator_names() -> list[str]:
    return [name for name in dir(torch._C._VariableFunctions) if not name.startswith("__")]


def for_operator(operator: Any) -> list[Addition]:
    """What Inductor runs when it lowers one of the user's own operators."""
    tables = {"lowering": lowering.lowerings, "layout rule": lowering._maybe_layout_constraints}
    tables["user lowering"] = getattr(lowering, "user_lowerings", {})
    return [
        Addition(f"{label} {operator}", table[operator])
        for label, table in tables.items()
        if holds_users_code(table.get(operator))
    ]


def has_own_lowering(operator: object) -> bool:
    """For one of the user's operators. Without one, Inductor's code calls the operator as it is."""
    given = getattr(lowering, "user_lowerings", {}).get(operator) or lowering.lowerings.get(operator)
    return given is not None and not getattr(given, "_is_fallback_handler", False)


def takes_symmetric_memory(operator: Any) -> bool:
    """From torch 2.14 on, a program can have Inductor allocate an operator's arguments there."""
    entry = torch._library.simple_registry.singleton.find(operator.name())
    return hasattr(entry, "symm_mem_args") and bool(entry.symm_mem_args.is_registered())


def layout_rule(operator: object) -> Callable[..., object] | None:
    """How Inductor lays out that call's arguments. It is the same before and after it has first met one."""
    by_tags = None
    if operator not in lowering.lowerings:
        by_tags = lowering.tag_to_layout_constraint(get_layout_constraint_tag(operator, with_default=True))
    return by_tags or lowering.maybe_layout_constraints(operator)  # type: ignore[no-any-return]


def in_options() -> list[Addition]:
    """The user's passes and other functions among the compiler's options."""
    return [
        Addition(f"option {name}", value)
        for module in (config, torch._functorch.config)
        for name, entry in module._config.items()
        if entry.value_type not in (bool, int, float, str) and not getattr(entry, "deprecated", False)
        for setting in [getattr(module, name)]
        for value in (setting if isinstance(setting, (list, tuple)) else [setting])
        if holds_users_code(value)
    ]


def lowerings_by_name() -> list[tuple[str, str]]:
    """Shows where one of torch's own lowerings was put in the place of another, as ``make_fallback`` does."""
    return by_name({it: how for it, how in lowering.lowerings.items() if it not in _implicit_fallbacks})


def covered_fingerprints(added: list[Addition]) -> list[tuple[str, Fingerprint]]:
    """Raises NoKeyError."""
    check_covered(found := [(addition.place, fingerprint(addition.code)) for addition in added])
    return found


def by_name(table: Mapping[Any, object]) -> list[tuple[str, str]]:
    """The name of the function that ``table`` has for each of ATen's operators."""
    return sorted(
        (operator.__name__, getattr(function, "__qualname__", ""))
        for operator, function in table.items()
        if isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten"
    )


def replaced_kernels() -> list[str]:
    """The ATen operators for which Python code outside torch has registered a kernel."""
    keys = (key.split("/") for key in list(torch.library._impls) if key.startswith("aten/"))
    names = sorted({name for _, name, dispatch_key in keys if dispatch_key != "Meta"})
    return [
        f"{name} {line.partition(':')[0]}"
        for name in names
        for line in torch._C._dispatch_dump(f"aten::{name}").splitlines()
        if line.endswith("(none) [ boxed ]") and ".cpp:" not in line and _is_users_registration(line)
    ]


def _is_users_registration(dump_line: str) -> bool:
    """The helpers in ``torch.library`` give their own file as the place of the user's registration."""
    return torch.__path__[0] not in dump_line or f"{torch.library.__file__}:" in dump_line


def holds_users_code(value: Any, depth: int = _WRAPPER_DEPTH) -> bool:
    """torch wraps most of what it is given, so this looks inside its wrappers."""
    kind = type(value)
    if kind is FunctionType and value.__closure__ is None:
        if is_users_code(value):
            return True
    elif not callable(value) and not issubclass(kind, (classmethod, functools.partialmethod, PatternEntry)):
        return False
    elif (
        is_users_code(value)
        or is_users_code(kind)
        or (depth and any(holds_users_code(part, depth - 1) for part in _wrapped_by(value)))
    ):
        return True
    if depth == _WRAPPER_DEPTH and (kind in _FROZEN or issubclass(kind, (type, PatternEntry))):
        _cleared[id(value)] = value
    return False


def _wrapped_by(value: Any) -> Iterator[object]:
    kind = type(value)
    if kind is FunctionType:
        yield from closure_of(value)
    elif kind in (MethodType, staticmethod, classmethod):
        yield value.__func__
    elif kind in (functools.partial, functools.partialmethod):
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind is functools._lru_cache_wrapper:
        yield value.__wrapped__
    elif issubclass(kind, PatternEntry):
        yield from vars(value).values()


def _tables() -> Iterator[tuple[str, Mapping[Any, object]]]:
    yield "Inductor's", {"choices": type(V.choices)}
    if selector := select_algorithm._ALGORITHM_SELECTOR_CACHE:
        yield "autotuning hook", dict(enumerate((*selector.preprocessing_fns, *selector.feedback_saver_fns)))
    for device in ("cpu", "cuda"):
        yield f"{device} codegen", vars(common.device_codegens[device])
    for label, functions in _traced_functions():
        yield label, {name: it.fget if type(it) is property else it for name, it in functions.items()}
    yield "lowering", lowering.lowerings
    yield "user lowering", getattr(lowering, "user_lowerings", {})
    yield "layout rule", lowering._maybe_layout_constraints
    yield "decomposition", decomposition.decompositions
    for stage, table in torch._decomp.global_decomposition_table.items():
        yield f"{stage} decomposition", table
    yield from _python_kernels()
    if api := sys.modules.get("torch.distributed.tensor._api"):
        dispatcher = api.DTensor._op_dispatcher
        for name, table in (vars(dispatcher) | vars(dispatcher.sharding_propagator)).items():
            if isinstance(table, dict):
                yield f"DTensor's {name}", table
    for name, module in list(sys.modules.items()):
        if name.startswith(_COMPILER_PACKAGES) and not name.startswith(_GENERATED_MODULES):
            yield from _in_module(name, vars(module))


def _python_kernels() -> Iterator[tuple[str, Mapping[Any, object]]]:
    for packet in list(vars(torch.ops.aten).values()):
        if type(packet) is torch._ops.OpOverloadPacket:
            for operator in (vars(packet)[name] for name in packet._dir):
                for table in filter(None, (operator.py_kernels, operator.python_key_table)):
                    yield operator.__name__, table


def _in_module(name: str, namespace: dict[str, Any]) -> Iterator[tuple[str, Mapping[Any, object]]]:
    yield name, namespace
    for attribute, value in list(namespace.items()):
        kind = type(value)
        if issubclass(kind, type) and value.__module__ == name:
            yield f"{name}.{attribute}", vars(value)
        elif kind is PatternMatcherPass or (kind in (list, dict) and "fx_passes" in name):
            groups = value.values() if kind is dict else value if kind is list else [value]
            for patterns in (it.patterns for it in groups if isinstance(it, PatternMatcherPass)):
                # The entries have no names, and their positions depend on when torch added its own.
                for entry in (
                    it for entries in patterns.values() for it in entries if id(it) not in _cleared
                ):
                    yield f"{name}.{attribute}", {"pattern": entry}


def _make_implicit_fallback(original: Callable[..., Any], op: object, *args: object, **kwargs: object) -> Any:
    _implicit_fallbacks.add(op)
    return original(op, *args, **kwargs)


HOOKS = [Hook("torch._inductor.graph:make_fallback", ("op",), _make_implicit_fallback)]
