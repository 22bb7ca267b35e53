"""Turns a graph that no cache has into a job, and a job's files into cache entries."""

import os
import pickle
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.fx import GraphModule

from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.traits import accelerators, uses_gpu
from raycompile.inductor.graphs import graph_keys
from raycompile.inductor.graphs.remote import device_facts, gpu_index, snapshot
from raycompile.inductor.graphs.remote.process_state import Probed, ProcessState
from raycompile.inductor.kernels import cpp_jobs
from raycompile.jobs import environment
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import GraphBuild, Job
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import Toolchain
from raycompile.report.write_recording import recorder

RESULT = "graph.pickle"

# torch, and the forks for a forward and a backward graph.
_ACTOR_BYTES = 3 * 2**29

# torch's Python source is compared for each job. Hashing it takes too long to do before actors are asked for.
_FACTS = ("torch", "torch build", "Python version")


class Miss(NamedTuple):
    """What AOTAutograd has at hand when no cache has a graph."""

    fake_inputs: Sequence[Any]
    aot_config: Any
    fake_mode: Any

    key: str
    """AOTAutograd's key, as it would be for the graph of the job. It is empty if there is none."""

    renumbering: gpu_index.Renumbering | None
    """From the GPU's index here to that in the job, if the two are to differ."""


class Kernel(NamedTuple):
    name: str

    call: str
    """The call of ``async_compile`` that defines it."""


class Result(NamedTuple):
    autograds_entry: bytes

    inductors_entries: dict[str, bytes]
    """By their keys, which AOTAutograd's entry names. They hold kernels as source only."""

    kernels: list[Kernel]
    has_backward: bool

    paddings: dict[str, bool]
    """What the actor took for true. It is not to be used before the asker has timed each."""

    memory_estimates: list[tuple[str, Any]]
    """For each graph: its kind, and the arguments of Inductor's signpost."""

    def for_gpu(self, index: int) -> "Result":
        """From the result of a job for the stand-in. Raises CompileHereError."""
        autograds, inductors = gpu_index.entries_for(index, self.autograds_entry, self.inductors_entries)
        return self._replace(autograds_entry=autograds, inductors_entries=inductors)


def toolchain(gpu: int | None) -> Toolchain:
    """For the GPU with this index, or else for the CPU, which C++ asks behind Inductor's back."""
    env = environment.travelling("graph", os.environ)
    if gpu is None:
        names, places = ("compiler", "CPU flags"), cpp_jobs.usual_places()
    else:
        names, places = ("triton", "C compiler"), Places.here()
        env[environment.GPU_MODEL_VARIABLE] = device_facts.model_of(gpu)
    return replace(Toolchain.describe("graph", (*_FACTS, *names), env, places), memory=_ACTOR_BYTES)


def job(compilation: Compilation, name: str, graph: GraphModule, miss: Miss) -> Job:
    """Raises graph_keys.NoKeyError, or whatever pickling does."""
    is_for_gpu = uses_gpu(miss.fake_inputs) or bool(accelerators(graph))
    _, *rest_of_key = graph_keys.in_store(compilation, miss.aot_config.cache_info.cache_key)
    # Guards come from the example's sizes, so another example may need other code.
    hints = [it.node.hint for it in miss.fake_inputs if isinstance(it, torch.SymInt)]
    digest = graph_keys.of_compiler(compilation, miss.aot_config, is_for_gpu)
    gpu = device_facts.Gpu.here(as_stand_in=miss.renumbering is not None) if is_for_gpu else None
    dumped = snapshot.dumps(
        snapshot.Setting(ProcessState.capture(), Probed.here(is_for_gpu), gpu),
        snapshot.Snapshot(graph, list(miss.fake_inputs), digest, recorder.is_on),
        miss.fake_mode,
        miss.renumbering,
    )
    tools = toolchain(torch.cuda.current_device() if is_for_gpu else None)
    key = tools.key(compilation.settings.namespace_or_user, miss.key, rest_of_key, hints, recorder.is_on)
    return Job(key, name, tools, GraphBuild(dumped, graph.code))


def with_paddings(first: Job, paddings: dict[str, bool]) -> Job:
    assert isinstance(first.build, GraphBuild)
    known = tuple(sorted(paddings.items()))
    return replace(
        first, key=first.toolchain.key(first.key, known), build=replace(first.build, paddings=known)
    )


def new_destination() -> Destination:
    return Destination(os.path.join(cache_dir(), "raycompile-graphs", uuid.uuid4().hex), ((RESULT, RESULT),))


def take_result(destination: Destination) -> Result:
    try:
        return pickle.loads(Path(destination.folder, RESULT).read_bytes())  # type: ignore[no-any-return]
    finally:
        discard(destination)


def discard(destination: Destination) -> None:
    shutil.rmtree(destination.folder, ignore_errors=True)
