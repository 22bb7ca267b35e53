"""Lets ranks share a graph job whichever GPU each has, though torch writes its index into keys and code.

A job names a stand-in for the asker's GPU, and each asker writes its own index into the result. The stand-in
is an index that few machines have, so a mention that was overlooked cannot pass for another rank's GPU.
"""

import io
import pickle
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch._inductor.codecache import code_hash
from torch.fx import GraphModule

from raycompile.inductor.core.traits import all_nodes, uses_gpu
from raycompile.inductor.graphs.remote.device_facts import STAND_IN
from raycompile.inductor.graphs.remote.eligibility import CompileHereError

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


def entries_for(index: int, autograds: bytes, inductors: dict[str, bytes]) -> tuple[bytes, dict[str, bytes]]:
    """The cache entries of a job for the stand-in, as they would be for the GPU with this index.

    Inductor's get new keys, since the ranks of a node share a cache folder. Raises CompileHereError.
    """
    keys = {key: f"{key}gpu{index}" for key in inductors}
    renumbering, renumbered = from_stand_in(index), {}
    for key, content in inductors.items():
        entry = _load(content, renumbering, keys)
        if index != STAND_IN and (found := _MAY_NAME_STAND_IN.search(entry.source_code)):
            raise CompileHereError("graph_did_not_load", f"its code may name a GPU in {found[0]}")
        entry.cache_key = code_hash(entry.source_code.strip())
        entry.device_idxs = type(entry.device_idxs)(index for _ in entry.device_idxs)
        renumbered[keys[key]] = pickle.dumps(entry)
    entry = _load(autograds, renumbering, keys)
    if entry.runtime_metadata.graphsafe_rng_state_index is not None:
        entry.runtime_metadata.graphsafe_rng_state_index = index
    return pickle.dumps(entry), renumbered


def _load(content: bytes, renumbering: Renumbering, keys: dict[str, str]) -> Any:
    """Only a pickler is shown every part of an object, so the entry is pickled once more."""

    class Replacer(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return keys[value] if type(value) is str and value in keys else renumbering.replacement(value)

    class Loader(pickle.Unpickler):
        def persistent_load(self, replacement: object) -> object:
            return replacement

    Replacer(stream := io.BytesIO()).dump(pickle.loads(content))
    return Loader(io.BytesIO(stream.getvalue())).load()
