"""Compiles one of FAMILIES for training on a simulated H100, with both backends, and prints the code.

Autograd needs CUDA's answers from before torch is imported, so this is a process of its own. Nothing runs.
"""

import json
import struct
import sys
import tempfile

from raycompile.workers.cuda_stub import CudaStub

# The start of a cudaDeviceProp, up to the compute capability.
FOR_CUDA_STUB = b"NVIDIA H100".ljust(360, b"\0") + struct.pack("ii", 9, 0)


def main(family, folder):
    CudaStub(folder).describe(FOR_CUDA_STUB, 0)
    import pytest
    import torch
    from torch._inductor.fx_passes import joint_graph
    from torch._inductor.graph import GraphLowering
    from torch._inductor.utils import fresh_cache
    from torch._subclasses import FakeTensorMode

    import raycompile
    from raycompile.inductor.graphs import fingerprint
    from raycompile.inductor.worker import cpu_constants
    from tests.support import fake_gpu
    from tests.support.checks import comparable
    from tests.support.families import FAMILIES

    patterns = joint_graph.lazy_init
    fake_gpu.install(patch := pytest.MonkeyPatch())
    patch.setattr(joint_graph, "lazy_init", patterns)
    patch.setattr(fingerprint, "STOCK", {*fingerprint.STOCK, "tests"})
    for hook in cpu_constants.HOOKS:
        hook.install()
    raycompile.configure(fallback=False, worker_wait_s=120)

    make, make_inputs = FAMILIES[family]
    model, inputs = make().bfloat16(), make_inputs()
    with FakeTensorMode(allow_non_fake_inputs=True):
        weights = {name: _on_gpu(it) for name, it in (*model.named_parameters(), *model.named_buffers())}
        inputs = {
            name: _on_gpu(it.bfloat16() if it.is_floating_point() else it) for name, it in inputs.items()
        }

    found = {}
    for backend in ("inductor", "raycompile"):
        patch.setattr(GraphLowering, "save_output_code", (modules := []).append)
        serial = {"compile_threads": 1} if backend == "inductor" else {}  # Stock's pool needs a real GPU.
        with (
            fresh_cache(),
            torch._inductor.config.patch(shape_padding=False, **serial),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            torch.nn.utils.stateless._reparametrize_module(model, weights),
        ):
            fake_gpu.compile_call(lambda: model(**inputs).last_hidden_state, backend)
        found[backend] = list(map(comparable, modules))
    print(json.dumps({**found, "stats": vars(raycompile.stats())}))


def _on_gpu(tensor):
    import torch

    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda:0")
    return torch.nn.Parameter(fake) if tensor.requires_grad else fake


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
