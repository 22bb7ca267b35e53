"""Compiles one of FAMILIES for training on a simulated H100, with both backends, and prints the code.

raycompile does so twice, as the ranks that have GPUs 0 and 3 of a node. Stock has GPU 3.
Autograd needs CUDA's answers from before torch is imported, so this is a process of its own. Nothing runs.
"""

import json
import struct
import sys
import tempfile

from raycompile.workers.cuda_stub import CudaStub

# The start of a cudaDeviceProp, up to the compute capability.
FOR_CUDA_STUB = b"NVIDIA H100".ljust(360, b"\0") + struct.pack("ii", 9, 0)


def main(folder, family, *extras):
    stub = CudaStub(folder)
    stub.describe(FOR_CUDA_STUB, 0)
    import pytest
    import torch
    from torch._inductor.graph import GraphLowering
    from torch._inductor.utils import fresh_cache
    from torch._subclasses import FakeTensorMode

    import raycompile
    from raycompile.graph.caching import fingerprint
    from raycompile.graph.remote import gpu_index
    from tests.support import fake_gpu
    from tests.support.checks import comparable
    from tests.support.families import FAMILIES

    fake_gpu.install(patch := pytest.MonkeyPatch(), has_cuda_stub=True)
    patch.setattr(fingerprint, "STOCK", {*fingerprint.STOCK, "tests"})
    raycompile.configure(fallback=False, worker_wait_s=120)

    make, make_inputs = FAMILIES[family]
    model, inputs = make().bfloat16(), make_inputs()
    if "flex" in extras:
        model.set_attn_implementation("flex_attention")
        model.config.use_cache = False
    if "checkpointed" in extras:
        model.activation_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()  # That hook breaks the graph.

    def code(backend, index):
        stub.describe(FOR_CUDA_STUB, index)
        fake_gpu.set_device(patch, index)
        with FakeTensorMode(allow_non_fake_inputs=True):
            weights = weights_on_gpu(model, index)
            fakes = {name: on_gpu(it, index) for name, it in inputs.items()}
        patch.setattr(GraphLowering, "save_output_code", (modules := []).append)
        serial = {"compile_threads": 1} if backend == "inductor" else {}  # Stock's pool needs a real GPU.
        with (
            torch._inductor.config.patch(shape_padding=False, **serial),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            torch.nn.utils.stateless._reparametrize_module(model, weights),
        ):
            fake_gpu.compile_call(lambda: model(**fakes).last_hidden_state, backend)
        return list(map(comparable, modules))

    results, renumber = [], gpu_index.entry_for
    patch.setattr(gpu_index, "entry_for", lambda *args: results.append(renumber(*args)) or results[-1])
    with fresh_cache():
        found = {"inductor": code("inductor", 3)}
    with fresh_cache():
        found |= {"first rank": code("raycompile", 0), "raycompile": code("raycompile", 3)}
    generators = [it.runtime_metadata.graphsafe_rng_state_index for it in results]
    print(json.dumps({**found, "generators": generators, "stats": vars(raycompile.stats())}))


def weights_on_gpu(model, index):
    return {name: on_gpu(it, index) for name, it in (*model.named_parameters(), *model.named_buffers())}


def on_gpu(tensor, index):
    import torch

    dtype = torch.bfloat16 if tensor.is_floating_point() else tensor.dtype
    fake = torch.empty(tensor.shape, dtype=dtype, device=f"cuda:{index}")
    return torch.nn.Parameter(fake) if tensor.requires_grad else fake


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, *sys.argv[1:])
