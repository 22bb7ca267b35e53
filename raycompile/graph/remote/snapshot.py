"""A graph with all that its code depends on, in a pickle. Tensors travel as shapes, and code by its name."""

import importlib
import io
import operator
import pickle
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

from raycompile.graph.aten import AtenGraph
from raycompile.graph.caching.fingerprint import is_users_code
from raycompile.graph.caching.registered import is_users_operator
from raycompile.graph.process_state import ProcessState
from raycompile.graph.remote.external.externals import Externals
from raycompile.graph.remote.external.operators import Definition
from raycompile.graph.remote.gpu_index import Renumbering
from raycompile.graph.remote.logs import LogSettings
from raycompile.graph.remote.probed import Probed
from raycompile.graph.remote.target import Gpu
from raycompile.torch_api.traits import mesh_in

# These hold Dynamo's own objects, or the user's.
_DRIVERS_NOTES = {"grapharg", "dynamo_flat_name_to_original_fqn"}
_DRIVERS_SHAPE_FIELDS = {"tracked_fakes", "fake_tensor_cache"}

_SHAPE_ENV, _UNPICKLER = "shape_env", "unpickler"


_MOST_CONSTANT_BYTES = 2**16

# Saved jobs of earlier releases name these classes by where they were.
_MOVED_MODULES = {
    "raycompile.inductor.graphs.remote.snapshot": __name__,
    "raycompile.inductor.graphs.remote.device_facts": Gpu.__module__,
    "raycompile.inductor.graphs.remote.process_state": ProcessState.__module__,
    "raycompile.inductor.core.thread_modes": ProcessState.__module__,
}
_MOVED_NAMES = {"_Switches": (ProcessState.__module__, "Switches"), "Probed": (Probed.__module__, "Probed")}


@dataclass(frozen=True)
class Snapshot:
    graph: GraphModule | AtenGraph
    """Dynamo's is to be traced. For an ATen graph, code is to be generated."""

    inputs: list[Any]
    """Those of Dynamo's graph: fake tensors and symbolic sizes. With an ATen graph, only the sizes."""

    compilers_digest: str
    """Of the asker's part of a stored graph's key. An actor that gets another compiles nothing."""

    is_recorded: bool

    externals: Externals | None = None
    """Of an ATen graph that the asker has traced."""
    logs: LogSettings = field(default=LogSettings())


@dataclass(frozen=True)
class Setting:
    """What must be in force on the actor before it can load the snapshot."""

    process: ProcessState
    probed: Probed
    gpu: Gpu | None


def dumps(
    setting: Setting, snapshot: Snapshot, fake_mode: FakeTensorMode, renumbering: Renumbering | None
) -> bytes:
    """Raises if the graph holds weights, or anything of the user's own."""
    shapes = {name: it for name, it in vars(fake_mode.shape_env).items() if name not in _DRIVERS_SHAPE_FIELDS}
    pickler = _Pickler(stream := io.BytesIO(), renumbering, isinstance(snapshot.graph, AtenGraph))
    for part in (setting, (shapes, fake_mode.allow_non_fake_inputs), snapshot):
        pickler.dump(part)
    return stream.getvalue()


class Reader(pickle.Unpickler):
    """Call ``setting``, put that in force, and then call ``snapshot``. It has a fake mode of its own."""

    def __init__(self, dumped: bytes, renumbering: Renumbering | None = None) -> None:
        super().__init__(io.BytesIO(dumped))
        self._renumbering = renumbering
        self._storages: dict[int, torch.UntypedStorage] = {}

    def setting(self) -> Setting:
        return self.load()  # type: ignore[no-any-return]

    def snapshot(self) -> Snapshot:
        self.fake_mode = FakeTensorMode(shape_env=ShapeEnv())
        shapes, self.fake_mode.allow_non_fake_inputs = self.load()
        vars(self.fake_mode.shape_env).update(shapes)
        with torch._dispatch.python.enable_python_dispatcher(), self.fake_mode.shape_env.suppress_guards():
            return self.load()  # type: ignore[no-any-return]

    def find_class(self, module: str, name: str) -> Any:
        if module in _MOVED_MODULES:
            module, name = _MOVED_NAMES.get(name, (_MOVED_MODULES[module], name))
        return super().find_class(module, name)

    def persistent_load(self, value: object) -> object:
        if isinstance(value, torch.device):
            return (self._renumbering and self._renumbering.replacement(value)) or value
        return self.fake_mode.shape_env if value == _SHAPE_ENV else self if value == _UNPICKLER else value

    def fake(self, form: "_TensorForm") -> FakeTensor:
        with torch.inference_mode(form.is_inference), torch.no_grad():
            if form.storage not in self._storages:
                whole = torch.empty(form.storage_bytes, dtype=torch.uint8, device="meta")
                self._storages[form.storage] = whole.untyped_storage()
            meta = torch.empty(0, dtype=form.dtype, device="meta")
            meta.set_(self._storages[form.storage], form.offset, form.shape, form.strides)
            torch._C._set_conj(meta, form.is_conj)
            torch._C._set_neg(meta, form.is_neg)
            fake = FakeTensor(self.fake_mode, meta.requires_grad_(form.requires_grad), form.device)
        if not form.is_leaf:
            with torch.inference_mode(False), torch.enable_grad():
                fake = torch._C._functions.DelayedError("this tensor has no history here", 1)(fake)
        if form.is_parameter:
            fake._is_param = True
        return fake

    def constant(self, values: torch.Tensor, device: torch.device) -> FakeTensor:
        """Stands in for a small tensor on the GPU, whose values Inductor writes into its code."""
        fake = FakeTensor(self.fake_mode, values.to("meta"), device)
        vars(fake).update(item=values.item, tolist=values.tolist)
        return fake


class _TensorForm(NamedTuple):
    storage: int
    storage_bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    is_parameter: bool
    is_inference: bool
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_TensorForm":
        is_plain = type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested
        if not is_plain:
            raise pickle.PicklingError(f"it holds a {type(tensor).__name__} that is real or unusual")
        storage = tensor.untyped_storage()
        return cls(
            *(
                storage._cdata,
                storage.nbytes(),
                tensor.storage_offset(),
                tuple(tensor.shape),
                tensor.stride(),
            ),
            *(tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf),
            *(
                isinstance(tensor, torch.nn.Parameter),
                tensor.is_inference(),
                tensor.is_conj(),
                tensor.is_neg(),
            ),
        )


class _NodeNumber(int):
    pass


class _TheReader:
    """Stands for the Reader that will load the pickle."""


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, renumbering: Renumbering | None, takes_constants: bool) -> None:
        """A real tensor in an ATen graph is a constant made by tracing. In Dynamo's, it is the user's."""
        super().__init__(stream)
        self._renumbering, self._takes_constants = renumbering, takes_constants

    def persistent_id(self, value: object) -> object:
        if value is _TheReader:
            return _UNPICKLER
        if type(value) is ShapeEnv:
            return _SHAPE_ENV
        renumbered = self._renumbering and self._renumbering.replacement(value)
        return renumbered or (value if type(value) is torch.device else None)  # A reader may renumber it.

    def reducer_override(self, value: Any) -> Any:
        if self._takes_constants and type(value) is torch.Tensor:
            if value.is_cpu and value.untyped_storage().nbytes() <= _MOST_CONSTANT_BYTES:
                return NotImplemented
            if value.is_cuda and (value.dim() == 0 or GraphLowering.can_inline_constant(value)):
                return Reader.constant, (_TheReader, value.cpu(), value.device)
        if isinstance(value, torch.Tensor):
            return Reader.fake, (_TheReader, _TensorForm.of(value))
        if mesh_in(value) is not None and self._takes_constants:
            return type(value), (None, value.script_class_name, None)
        if isinstance(value, torch.memory_format):  # pickle names it by any module that has imported torch.
            return _function, ("torch", str(value).removeprefix("torch."))
        if isinstance(value, torch.Generator):
            return _generator, (value.device,)
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            node = value.node
            return _symbol, (type(value), node._expr, node.shape_env, node.pytype, node._hint)
        if isinstance(value, GraphModule):
            return _module, _parts_of(value)
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _operator, (f"{value.namespace}.{value.name()}",)
        if isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            return _operator, (str(value), Definition.of(value) if is_users_operator(value) else None)
        if is_users_code(value):
            raise pickle.PicklingError(f"{value} is not part of torch")
        if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:  # As max_pool2d is.
            name = value.__module__, value.__name__
            return (_function, name) if _function(*name) is value else NotImplemented
        return NotImplemented


def _symbol(kind: type, *node: object) -> object:
    return kind(SymNode(*node))


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index].clone_state()


def _operator(name: str, definition: Definition | None = None) -> object:
    if definition is not None:
        definition.define()
    return operator.attrgetter(name)(torch.ops)


def _function(module: str, name: str) -> object:
    return getattr(importlib.import_module(module), name)


def _notes(meta: dict[str, Any]) -> dict[str, object]:
    """The user's classes in a node's stacks are replaced by their names."""
    notes = {name: value for name, value in meta.items() if name not in _DRIVERS_NOTES}
    for prefix in ("", "fwd_"):
        if modules := notes.get(name := f"{prefix}nn_module_stack"):
            notes[name] = {key: (path, _name(kind)) for key, (path, kind) in modules.items()}
        if functions := notes.get(name := f"{prefix}source_fn_stack"):
            notes[name] = [(node, _name(function)) for node, function in functions]
    return notes


def _name(source: object) -> str:
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def _parts_of(module: GraphModule) -> tuple[object, ...]:
    numbers = {node: _NodeNumber(index) for index, node in enumerate(module.graph.nodes)}
    nodes = [
        (
            it.op,
            it.target,
            *torch.fx.map_arg((it.args, it.kwargs), numbers.get),
            it.name,
            it.type,
            _notes(it.meta),
        )
        for it in numbers
    ]
    names = (node.target for node in numbers if node.op in ("get_attr", "call_module"))
    attributes = {name: operator.attrgetter(name)(module) for name in names}
    return nodes, attributes, _notes(module.meta), hasattr(module, "_param_name_to_source")


def _module(
    nodes: list[Any], attributes: dict[str, object], meta: dict[str, object], has_sources: bool
) -> GraphModule:
    graph, made = Graph(), list[Node]()
    for op, target, args, kwargs, name, type_, notes in nodes:
        arguments = map_aggregate((args, kwargs), lambda it: made[it] if type(it) is _NodeNumber else it)
        made.append(node := graph.create_node(op, target, *arguments, name, type_))
        node.meta = notes
        if op == "placeholder":
            node._dynamo_source = None
    module = GraphModule(attributes, graph)
    module.meta.update(meta)
    if has_sources:  # With this, AOTAutograd reads the static inputs off the placeholders.
        module._param_name_to_source = {}
    return module
