"""One of the parts into which Dynamo splits a DDP model's graph, where the linker has not cut it.

Dynamo needs a part's outputs to compile the next one. If AOTAutograd has run, it calls the compiled function
on fake tensors, which only stock's runtime allows. Otherwise it runs the part's own graph.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch._dynamo.utils import counters
from torch._guards import TracingContext

from raycompile.graph import aten
from raycompile.graph.piece import Piece
from raycompile.graph.placement import CompileHereError
from raycompile.graph.request import Request


def is_being_compiled() -> bool:
    return bool((context := TracingContext.try_get()) and context.fakify_first_call)


@contextlib.contextmanager
def unseen_by_dynamo() -> Iterator[None]:
    """Dynamo tells by this count whether AOTAutograd has run."""
    before = counters["aot_autograd"]["total"]
    try:
        yield
    finally:
        counters["aot_autograd"]["total"] = before


def check_strides(request: Request, piece: Piece) -> None:
    """The next part is compiled for eager's strides, which Inductor may not keep if they have gaps."""
    assert piece.entry is not None
    outputs = [
        getattr(it, "meta", {}).get("example_value") for it in request.graph.graph.output_node().args[0]
    ]
    meta, found = piece.entry.runtime_metadata, getattr(piece.forward.code, "output_strides", None) or ()
    for output, strides in zip(outputs, found[meta.num_mutated_inp_runtime_indices :], strict=False):
        if isinstance(output, torch.Tensor) and strides != aten.printed(output.stride()):
            raise CompileHereError(
                "graph_did_not_load", "an output of DDP's part has other strides than in eager"
            )
    if piece.entry.maybe_subclass_meta is not None:
        raise CompileHereError("graph_cannot_be_sent", "DDP's part has tensor subclasses")
