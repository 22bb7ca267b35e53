"""What a stored graph depends on beyond torch's own key for it. docs/store.md has the list.

A graph has two kinds of entry. AOTAutograd's is found by Dynamo's graph, and stands for tracing it.
Inductor's are found by the traced graphs, so they show whatever tracing did, and stand for lowering and
codegen.

Facts about the graph, the process and the compiler's code are added to torch's key, so they hold in the local
cache too, and stock never finds an entry of ours there. Facts about the machine are added only in the store.
"""

import functools
import logging
import threading
import uuid
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import config
from torch._inductor.codecache import torch_key
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._triton import has_triton_package

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.graph.caching import registered
from raycompile.graph.caching.fingerprint import Fingerprint, fingerprint, is_users_code
from raycompile.graph.caching.registered import Addition, holds_users_code
from raycompile.graph.process_state import Switches, ThreadModes
from raycompile.jobs import facts
from raycompile.jobs.places import Places
from raycompile.kernels import cpu_isa
from raycompile.system import digests
from raycompile.system.processes import PACKAGE
from raycompile.torch_api import torch_flags
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import accelerators, all_nodes, mesh_in, plain_tensors, reads_a_mesh

log = logging.getLogger(__name__)

# With one of these options changed, a pass may write this process's rank into a graph that has collectives.
_RANK_OPTIONS = (
    "bucket_",
    "_collective.",
    "_micro_pipeline_tp",
    "_fuse_ddp_communication",
    "aten_distributed_optimizations.",
)

unsaved: Counter[str] = Counter()
"""The keys of graphs that no key can really cover, with how many entries are to come. None is saved."""

_THIS_PROCESS = uuid.uuid4().hex


class NoKeyError(Exception):
    """No key can cover this graph, so it is neither looked for in the store nor put there."""

    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason


class _Latest(threading.local):
    """torch looks a graph up just after it has made its key."""

    key = ""
    tracing: Any = None
    obstacle: NoKeyError | None = None
    graph: Callable[[], GraphModule | None]
    facts: object = None


_latest = _Latest()


class _Scan(FeatureState):
    """A hit looks up three entries, and a scan takes tens of milliseconds. Each lowering has a new scan."""

    @functools.cached_property
    def additions(self) -> list[Addition]:
        return registered.find()

    @functools.cached_property
    def fingerprints(self) -> list[tuple[str, Fingerprint]]:
        return [(it.place, fingerprint(it.code)) for it in self.additions]

    @functools.cached_property
    def code(self) -> object:
        """All of the compiler's code that torch's key lacks, as far as fingerprints cover it."""
        # torch's key has the uuid() of a pass, which vouches for whatever the fingerprint cannot cover.
        passes = [(it.place, fingerprint(it.code).digest) for it in registered.in_options()]
        names = digests.short((registered.lowerings_by_name(), registered.renamed_functions()))
        return passes, names, self.fingerprints, registered.replaced_kernels()


def additions(compilation: Compilation) -> list[Addition]:
    """The code that others have added to the compiler."""
    return compilation.state(_Scan).additions or registered.in_options()


def is_latest(key: str) -> bool:
    return key == _latest.key


def latest_obstacle() -> NoKeyError | None:
    """Why the key that has just been made cannot be used again."""
    return _latest.obstacle


def in_store(compilation: Compilation, key: str) -> tuple[object, ...]:
    """The whole key of an entry, which starts with torch's ``key``. Raises NoKeyError if there is none."""
    if is_latest(key) and _latest.obstacle is not None:
        raise NoKeyError(_latest.obstacle.reason, str(_latest.obstacle))
    _check_covered(compilation.state(_Scan).fingerprints)
    return key, machine()


def latest_parts(compilation: Compilation) -> tuple[GraphModule, dict[str, object]]:
    """The graph whose key has just been made, and our parts of that key by the names that users see."""
    cpu, build, gpus = machine()
    (models, triton), cudnn = gpus or ((None, None), None)
    return _latest.graph(), {
        "torch_build": (build, torch_key()),
        "raycompile_release": own_code(),
        "gpu": models,
        "toolchain": (cpu, triton, cudnn),
        "process_state": (_process(), _latest.tracing and _latest.tracing[:-2]),
        "registered_code": compilation.state(_Scan).code,
        "operators_or_rank": _latest.facts,
    }


def of_compiler(compilation: Compilation, uses_gpu: bool) -> str:
    """A digest of this process's part in a key. A graph actor must come to the same as its asker."""
    cudnn = torch_flags.cudnn_version() if uses_gpu else None
    code = torch_key(), own_code(), compilation.state(_Scan).code
    return digests.short((_process(), _tracing_state(select_decomp_table()), code, cudnn))


def machine() -> tuple[object, object, Any]:
    gpus: Any = None
    if torch.cuda.is_available() and has_triton_package():
        from raycompile.kernels import triton_jobs

        devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        models = [(it.name, it.major, it.minor, it.multi_processor_count) for it in devices]
        # An entry holds Triton's binaries, and the strides that cuDNN gives to its results.
        gpus = models[:1] if len(set(models)) == 1 else models, triton_jobs.toolchain().key()
        gpus = gpus, torch_flags.cudnn_version()
    return cpu_isa.identity(), facts.probe("torch build", Places.here()), gpus


def _process() -> object:
    """torch's key has the options of Inductor and AOTAutograd."""
    return Switches.capture(), torch.fx.experimental._config.save_config_portable()


@functools.cache
def own_code() -> str:
    """A digest of raycompile's source, so that a wrong entry does not outlive the release that fixes it."""
    return digests.of_folder(str(PACKAGE), (".py",))


def _fingerprints(added: list[Addition]) -> list[tuple[str, Fingerprint]]:
    _check_covered(found := [(addition.place, fingerprint(addition.code)) for addition in added])
    return found


def _check_covered(fingerprints: list[tuple[str, Fingerprint]]) -> None:
    for place, (_, unknown) in fingerprints:
        if unknown is not None:
            raise NoKeyError("graph_key_unknown", f"no key can cover {unknown}, for {place}")


def _leaves(*values: object) -> list[Any]:
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(values, leaves.append)
    return leaves


def is_collective(target: object) -> bool:
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target).partition(".")[0] in registered.COLLECTIVES
    return False


def _groups() -> dict[str, object]:
    """By name: the backend and the ranks of each process group that this rank is in."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    world = torch.distributed.distributed_c10d._world
    return {
        name: (world.pg_map[group][0], list(world.pg_group_ranks[group]))
        for group, name in world.pg_names.items()
    }


def output_notes(graph: GraphModule) -> str:
    """What a graph's last node says of the layout of its outputs. torch's keys leave that out."""
    notes = getattr(graph, "gm", graph).graph.output_node().meta
    return str([it for it in notes.items() if it[0].startswith(("raycompile", "user_visible"))])


def _gpus_beyond_inputs(graph: GraphModule, inputs: Sequence[object]) -> list[str]:
    """The GPUs that a graph uses but has no input on, as with ``x.cuda()``. torch's key lacks them."""
    known = {it.device for it in inputs if isinstance(it, torch.Tensor)}
    return sorted(map(str, accelerators(graph) - known))


# Inductor's entries.


def facts_of_traced(graph: GraphModule, inputs: Sequence[object]) -> Iterator[object]:
    """A graph's code names its operators and process groups, and says nothing of what they are."""
    yield from _gpus_beyond_inputs(graph, inputs)
    groups, has_collectives = _groups(), False
    for node in all_nodes(graph):
        arguments = _leaves(node.args, node.kwargs)
        # An operator that mutates is an argument of the one that makes it functional.
        for operator in (it for it in (node.target, *arguments) if isinstance(it, torch._ops.OpOverload)):
            if registered.is_users_operator(operator):
                results = [_form(value) for value in _leaves(node.meta.get("val"))]
                yield str(operator._schema), sorted(map(str, operator.tags)), results
                yield _fingerprints(registered.for_operator(operator))
                rule = getattr(registered.layout_rule(operator), "__name__", None)
                yield rule, operator in torch.fx.node._side_effectful_functions
                yield registered.takes_symmetric_memory(operator)
            if is_collective(operator):
                has_collectives = True
                yield [groups.get(name) for name in arguments if isinstance(name, str)]
        if reads_a_mesh(node):
            yield _mesh(mesh_in(node.meta["val"]))
        if "constant_args_idx" in node.kwargs:  # One of the user's Triton kernels.
            kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
            yield [getattr(kernel, it, None) for it in ("restore_value", "reset_to_zero")]
    if has_collectives and groups and passes_may_read_the_rank():
        yield torch.distributed.get_rank()


def _form(value: Any) -> object:
    """What an operator's fake kernel said of a result."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return str((value.shape, value.stride(), value.storage_offset(), value.dtype, value.device))
    return (
        str(value) if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else type(value).__name__
    )


def passes_may_read_the_rank() -> bool:
    options = {
        name: entry.default for name, entry in config._config.items() if name.startswith(_RANK_OPTIONS)
    }
    is_changed = any(getattr(config, name) != default for name, default in options.items())
    return is_changed or bool(registered.in_options() or registered.find())


# AOTAutograd's entries.


def _facts_of_dynamos(graph: GraphModule, inputs: Any) -> Iterator[object]:
    """Tracing a DTensor writes this rank's place in the mesh into the traced graphs."""
    graph = getattr(graph, "gm", graph)  # Compiled autograd wraps its graphs.
    yield from _gpus_beyond_inputs(graph, inputs)
    yield from _places_in_storage(graph, inputs)
    examples = (
        *inputs,
        *(node.meta.get("example_value") for node in all_nodes(graph) if node.op == "get_attr"),
    )
    yield from ((position, _mesh(it)) for position, it in enumerate(map(mesh_in, examples)) if it is not None)
    used = {id(it): it for it in (*_leaves(*inputs), *_used_by(graph))}
    values = [getattr(it, "real_obj", it) if _is_opaque(it) else it for it in used.values()]
    if any(map(is_distributed, values)) and (groups := _groups()):
        meshes = (getattr(it, "device_mesh", it) for it in values if is_distributed(it))
        distinct = {id(it): it for it in meshes if isinstance(it, torch.distributed.DeviceMesh)}
        yield torch.distributed.get_rank(), groups, list(map(_mesh, distinct.values()))
    for value in values:
        if is_users_code(value) or is_users_code(type(value)) or registered.is_users_operator(value):
            raise NoKeyError("graph_traces_user_code", f"tracing runs the code of {_name_of(value)}")
        if name := registered.patched_callee(value):
            raise NoKeyError("graph_traces_user_code", f"torch's {name} has been replaced")
        if isinstance(value, torch.ScriptObject):
            raise NoKeyError("graph_traces_user_code", "tracing runs the fake class of a script object")
    if replaced := registered.replaced_kernels():
        raise NoKeyError("graph_traces_user_code", f"the kernel {replaced[0]} has been replaced")


def _places_in_storage(graph: GraphModule, inputs: Sequence[object]) -> Iterator[object]:
    """Which inputs share memory, and where they lie in it. A graph that mutates them is traced for that."""
    sharers = defaultdict(list)
    for position, tensor in enumerate(part for it in inputs for part in plain_tensors(it)):
        if tensor.layout == torch.strided:
            base = None if tensor._base is None else (tensor._base.shape, tensor._base.stride())
            sharers[tensor.untyped_storage()._cdata].append((position, tensor.storage_offset(), base))
    reads_storage = any("as_strided" in str(node.target) for node in all_nodes(graph))
    yield from (str(places) for places in sharers.values() if len(places) > 1 or reads_storage)


def _used_by(graph: GraphModule) -> Iterator[object]:
    """Each function, operator, module, constant and tensor that tracing the graph will meet."""
    yield from graph.modules()
    for node in all_nodes(graph):
        yield getattr(torch.Tensor, node.target, None) if node.op == "call_method" else node.target
        for value in _leaves(node.args, node.kwargs, node.meta.get("example_value")):
            yield value
            if hasattr(type(value), "__tensor_flatten__"):
                yield from (getattr(value, name) for name in value.__tensor_flatten__()[0])


def _is_opaque(value: object) -> bool:
    return isinstance(value, torch._library.fake_class_registry.FakeScriptObject)


def is_distributed(value: object) -> bool:
    module = getattr(value if callable(value) else type(value), "__module__", None) or ""
    return is_collective(value) or module.startswith(("torch.distributed", "torch._C._distributed"))


def _name_of(value: object) -> object:
    return value if callable(value) and not isinstance(value, torch.nn.Module) else type(value)


def _mesh(mesh: Any) -> object:
    with _disable_current_modes():
        return mesh.mesh.tolist(), mesh.get_coordinate(), mesh.mesh_dim_names, mesh._dim_group_names


def _tracing_state(decompositions: Mapping[Any, object]) -> object:
    """What tracing depends on, and lowering does not."""
    standard = {it: how for it, how in decompositions.items() if not registered.is_users_operator(it)}
    own = [Addition(f"decomposition {it}", how) for it, how in standard.items() if holds_users_code(how)]
    return (
        # The grad mode is in torch's key, and explains a miss under a name of its own.
        (ThreadModes.capture()._replace(is_grad_enabled=True), torch.is_anomaly_enabled()),
        torch.get_default_device().type,
        digests.short(registered.by_name(decompositions)),
        _fingerprints(sorted(own, key=lambda addition: addition.place)),
    )


def _extend(
    compilation: Compilation,
    key: str,
    graph: GraphModule,
    graph_facts: Iterator[object],
    tracing: Callable[[], object] | None = None,
) -> str:
    """Returns ``key`` with all but the machine's facts. ``tracing`` is given for AOTAutograd's key."""
    _latest.facts = found = list[object]()
    _latest.tracing = _latest.obstacle = code = None
    _latest.graph = weakref.ref(getattr(graph, "gm", graph))
    try:
        code = compilation.state(_Scan).code
        found.extend(graph_facts)
        _latest.tracing = tracing and tracing()
    except NoKeyError as error:
        _latest.obstacle = NoKeyError(error.reason, str(error))  # Its traceback would hold the graph.
    except Exception as error:  # The graph can still be compiled.
        log.debug("cannot describe a graph", exc_info=True)
        _latest.obstacle = NoKeyError("graph_key_unknown", f"it cannot be described: {error!r}")
    _latest.key = key + digests.short(
        (own_code(), code, (_process(), _latest.tracing), found, output_notes(graph))
    )
    if _latest.obstacle is not None:
        # Direct callers need a key: standalone_compile to save an artifact, and vLLM to know equal layers.
        _latest.key += _THIS_PROCESS
        unsaved[_latest.key] += 1
    return _latest.key


def _inductors_key(
    original: Callable[..., Any],
    gm: GraphModule,
    example_inputs: Sequence[object],
    *args: object,
    **kwargs: object,
) -> Any:
    key, details = original(gm, example_inputs, *args, **kwargs)
    if (compilation := context.current()) is not None:
        key = _extend(compilation, key, gm, facts_of_traced(gm, example_inputs))
    return key, details


def _autograds_key(
    original: Callable[..., Any],
    gm: GraphModule,
    inputs: Any,
    aot_config: Any,
    *args: object,
    **kwargs: object,
) -> Any:
    key, details = original(gm, inputs, aot_config, *args, **kwargs)
    if (compilation := context.current()) is not None:
        tracing = functools.partial(_tracing_state, aot_config.decompositions or {})
        key = _extend(compilation, key, gm, _facts_of_dynamos(gm, inputs), tracing)
    return key, details


def _new_pickler(original: Callable[..., None], pickler: Any, *args: object, **kwargs: object) -> None:
    """pickle names a memory format by the first module to have imported torch, which differs by program."""
    original(pickler, *args, **kwargs)
    if context.current() is not None:
        pickler.dispatch_table[torch.memory_format] = lambda it: (str, (str(it),))


def _reduce_object(original: Callable[..., Any], pickler: Any, value: Any) -> Any:
    """torch pickles a mesh into its keys, with parts that differ in every process. Ours describe the mesh."""
    if context.current() is None or mesh_in(value) is None:
        return original(pickler, value)
    return str, (value.script_class_name,)


HOOKS = [
    Hook("torch._inductor.codecache:FxGraphCachePickler.__init__", ("self",), _new_pickler),
    Hook(
        "torch._inductor.codecache:FxGraphCachePickler._reduce_fake_script_object",
        ("self",),
        _reduce_object,
        is_optional=True,
    ),
    Hook("torch._inductor.codecache:compiled_fx_graph_hash", ("gm", "example_inputs"), _inductors_key),
    Hook("torch._functorch._aot_autograd.autograd_cache:autograd_cache_key", (), _autograds_key),
]
