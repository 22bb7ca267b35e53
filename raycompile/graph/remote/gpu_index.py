"""Lets ranks share a graph job whichever GPU each has, though torch writes its index into keys and code.

A job names a stand-in for the asker's GPU, and each asker writes its own index into the result. The stand-in
is an index that few machines have, so a mention that was overlooked cannot pass for another rank's GPU.
"""

import io
import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch._inductor.codecache import FxGraphHashDetails
from torch.fx import GraphModule

from raycompile.compilation.context import bound
from raycompile.graph.placement import CompileHereError
from raycompile.graph.remote.target import STAND_IN
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.traits import all_nodes, uses_gpu
from raycompile.torch_api.types import AutogradEntry

# What comes before a GPU's index: in any graph, and in the code that Inductor writes.
_IN_GRAPHS = "cuda:|type='cuda', index="
_IN_CODE = (
    _IN_GRAPHS + r"|_DeviceGuard\(|set_device\(|get_raw_stream\(|default_generators\["
    r"|\bstream|\braw_stream|semaphores_cuda_"
)
_MAY_NAME_STAND_IN = re.compile(rf"(?i)(?:device|stream|generators)\w*[(\[=]{STAND_IN}\b")


class Renumbering(NamedTuple):
    """Replaces one GPU's index with another, in devices and in text."""

    old: int
    new: int

    prefix: str
    """A pattern for the text that comes before the index."""

    def text(self, text: str) -> str:
        return re.sub(rf"({self.prefix}){self.old}\b", rf"\g<1>{self.new}", text)

    def replacement(self, value: object) -> object:
        """For use as a pickler's ``persistent_id``. It is None for a value that does not name the GPU."""
        if isinstance(value, torch.device) and value == torch.device("cuda", self.old):
            return torch.device("cuda", self.new)
        if type(value) is str and str(self.old) in value and (changed := self.text(value)) != value:
            return changed
        return None


def to_stand_in(graph: GraphModule, inputs: Sequence[object]) -> Renumbering | None:
    """None if the job must keep the real index, because some mention of it could not be rewritten."""
    # With no input on the GPU, the key has the index as a number. With that option, an entry nests a pickle.
    if not uses_gpu(inputs) or getattr(config, "wrap_inductor_compiled_regions", False):
        return None
    for node in all_nodes(graph):
        devices = node.args[1:2] if node.target in ("to", "cuda") else ()
        if any(type(it) is int for it in (*devices, node.kwargs.get("device"))):  # As in x.to(3).
            return None
    return Renumbering(torch.cuda.current_device(), STAND_IN, _IN_GRAPHS)


def from_stand_in(index: int) -> Renumbering:
    return Renumbering(STAND_IN, index, _IN_CODE)


def code_for(index: int, pickled: bytes) -> Any:
    """Inductor's entry from a job for the stand-in, as it would be for this GPU. Raises CompileHereError."""
    code = _load(pickled, from_stand_in(index))
    if index != STAND_IN and (found := _MAY_NAME_STAND_IN.search(code.source_code)):
        raise CompileHereError("graph_did_not_load", f"its code may name a GPU in {found[0]}")
    code.device_idxs = type(code.device_idxs)(index for _ in code.device_idxs)
    return code


def entry_for(index: int, pickled: bytes) -> AutogradEntry:
    """The same, for AOTAutograd's entry."""
    entry = _load(pickled, from_stand_in(index))
    if entry.runtime_metadata.graphsafe_rng_state_index is not None:
        entry.runtime_metadata.graphsafe_rng_state_index = index
    return entry


def _load(content: bytes, renumbering: Renumbering) -> Any:
    """Only a pickler is shown every part of an object, so the entry is pickled once more."""

    class Loader(pickle.Unpickler):
        def persistent_load(self, replacement: object) -> object:
            return replacement

    class Replacer(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return renumbering.replacement(value)

    Replacer(stream := io.BytesIO()).dump(pickle.loads(content))
    return Loader(io.BytesIO(stream.getvalue())).load()


class Digests:
    """Within ``noted``, each digest in a key of torch's is also taken with the stand-in, for a job's key."""

    def __init__(self, renumbering: Renumbering | None) -> None:
        self.renumbering = renumbering
        self.with_stand_in: dict[str, str] = {}

    def noted(self) -> AbstractContextManager[None]:
        return bound(_digests, self if self.renumbering else None)

    def for_any_gpu(self, key: str) -> str:
        for own, shared in self.with_stand_in.items():
            key = key.replace(own, shared)
        return key


_digests: ContextVar[Digests | None] = ContextVar("raycompile_digests", default=None)


def _digest(original: Callable[..., str], pickler: Any, obj: object) -> str:
    digest = original(pickler, obj)
    if (digests := _digests.get()) and digests.renumbering and isinstance(obj, FxGraphHashDetails):
        pickler.persistent_id = digests.renumbering.replacement
        digests.with_stand_in[digest] = original(pickler, obj)
        pickler.persistent_id = lambda _: None
    return digest


HOOKS = [Hook("torch._inductor.codecache:FxGraphCachePickler.get_hash", ("self", "obj"), _digest)]
