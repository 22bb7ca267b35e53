"""Each function makes its inputs, and returns a step that gives the outputs and then any gradients."""

import torch
import triton
import triton.language as tl
from torch.nn import functional

_SHAPE = 2, 2048, 16, 128  # Sequences, tokens, heads and their width.


def _training(function, inputs, weights=()):
    leaves = [it.requires_grad_() for it in (*inputs, *weights)]

    def step():
        output = function(*inputs)
        return [output.detach(), *torch.autograd.grad(output.float().square().sum(), leaves)]

    return step


def _queries_keys_and_values():
    return [functional.normalize(torch.randn(_SHAPE), dim=-1).bfloat16() for _ in range(3)]


def _delta_rule():
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    decays, strengths = functional.logsigmoid(torch.randn(_SHAPE[:3])), torch.rand(_SHAPE[:3]).bfloat16()
    inputs = [*_queries_keys_and_values(), decays, strengths]
    return _training(lambda *inputs: chunk_gated_delta_rule(*inputs)[0], inputs)


def _gla():
    from fla.ops.gla import chunk_gla

    inputs = [*_queries_keys_and_values(), functional.logsigmoid(torch.randn(_SHAPE)).bfloat16()]
    return _training(lambda *inputs: chunk_gla(*inputs)[0], inputs)


def _liger():
    """One layer of a Llama."""
    import transformers as hf
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    config = hf.LlamaConfig(
        hidden_size=2048, num_hidden_layers=1, num_attention_heads=16, intermediate_size=5632
    )
    model = hf.LlamaModel(config).bfloat16()
    return _training(
        lambda x: model(inputs_embeds=x, use_cache=False).last_hidden_state,
        [torch.randn(4, 512, 2048).bfloat16()],
        model.layers.parameters(),
    )


@triton.jit
def _add_one(x):
    tl.store(x, tl.load(x) + 1)


def _launches():
    x = torch.zeros(1)

    def step():
        for _ in range(10_000):
            _add_one[(1,)](x)
        return [x.clone()]

    return step


WORKLOADS = {"delta-rule": _delta_rule, "gla": _gla, "liger": _liger, "launches": _launches}
