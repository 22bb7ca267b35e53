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
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._inductor.codecache import torch_key
from torch._inductor.decomposition import select_decomp_table
from torch.fx import GraphModule
from torch.utils._triton import has_triton_package

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.graph.caching.fingerprint import NoKeyError, check_covered
from raycompile.graph.caching.graph_facts import facts_of_dynamos, facts_of_traced, output_notes
from raycompile.graph.caching.scan import Scan
from raycompile.graph.process_state import Switches, ThreadModes
from raycompile.jobs import facts
from raycompile.jobs.places import Places
from raycompile.kernels import cpu_isa
from raycompile.system import digests
from raycompile.system.processes import PACKAGE
from raycompile.torch_api import torch_flags
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import is_all_on_gpus, mesh_in

log = logging.getLogger(__name__)

unsaved: Counter[str] = Counter()
"""The keys of graphs that no key can really cover, with how many entries are to come. None is saved."""

_THIS_PROCESS = uuid.uuid4().hex


class _Latest(threading.local):
    """torch looks a graph up just after it has made its key."""

    key = ""
    process: object = None
    tracing: Any = None
    obstacle: NoKeyError | None = None
    graph: Callable[[], GraphModule | None]
    facts: object = None


_latest = _Latest()


def is_latest(key: str) -> bool:
    return key == _latest.key


def latest_obstacle() -> NoKeyError | None:
    """Why the key that has just been made cannot be used again."""
    return _latest.obstacle


def in_store(compilation: Compilation, key: str) -> tuple[object, ...]:
    """The whole key of an entry, which starts with torch's ``key``. Raises NoKeyError if there is none."""
    if is_latest(key) and _latest.obstacle is not None:
        raise NoKeyError(_latest.obstacle.reason, str(_latest.obstacle))
    check_covered(compilation.state(Scan).fingerprints)
    return with_machine(key)


def with_machine(key: str) -> tuple[object, ...]:
    """The same without the checks, for an entry that no added code can have made."""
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
        "process_state": (_latest.process, _latest.tracing and _latest.tracing[:-2]),
        "registered_code": compilation.state(Scan).code,
        "operators_or_rank": _latest.facts,
    }


def of_compiler(compilation: Compilation, uses_gpu: bool) -> str:
    """A digest of this process's part in a key. A graph actor must come to the same as its asker."""
    cudnn = torch_flags.cudnn_version() if uses_gpu else None
    code = torch_key(), own_code(), compilation.state(Scan).code
    return digests.short((_process(), _tracing_state(compilation, select_decomp_table()), code, cudnn))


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


def _process(may_use_threads: bool = True) -> object:
    """torch's key has the options of Inductor and AOTAutograd."""
    switches = Switches.capture() if may_use_threads else replace(Switches.capture(), threads=0)
    return switches, torch.fx.experimental._config.save_config_portable()


@functools.cache
def own_code() -> str:
    """A digest of raycompile's source, so that a wrong entry does not outlive the release that fixes it."""
    return digests.of_folder(str(PACKAGE), (".py",))


def _tracing_state(compilation: Compilation, decompositions: Mapping[Any, object]) -> object:
    """What tracing depends on, and lowering does not."""
    return (
        # The grad mode is in torch's key, and explains a miss under a name of its own.
        (ThreadModes.capture()._replace(is_grad_enabled=True), torch.is_anomaly_enabled()),
        torch.get_default_device().type,
        *compilation.state(Scan).of_decompositions(decompositions),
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
    _latest.graph = weakref.ref(module := getattr(graph, "gm", graph))
    _latest.process = _process(may_use_threads=not is_all_on_gpus(module))
    try:
        code = compilation.state(Scan).code
        found.extend(graph_facts)
        _latest.tracing = tracing and tracing()
    except NoKeyError as error:
        _latest.obstacle = NoKeyError(error.reason, str(error))  # Its traceback would hold the graph.
    except Exception as error:  # The graph can still be compiled.
        log.debug("cannot describe a graph", exc_info=True)
        _latest.obstacle = NoKeyError("graph_key_unknown", f"it cannot be described: {error!r}")
    _latest.key = key + digests.short(
        (own_code(), code, (_latest.process, _latest.tracing), found, output_notes(graph))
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
        key = _extend(compilation, key, gm, facts_of_traced(compilation, gm, example_inputs))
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
        tracing = functools.partial(_tracing_state, compilation, aot_config.decompositions or {})
        key = _extend(compilation, key, gm, facts_of_dynamos(gm, inputs), tracing)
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
