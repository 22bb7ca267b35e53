"""One tiny model of each of several families, and its inputs."""

import pytest
import torch
import transformers as hf

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}


def tokens():
    return {"input_ids": torch.randint(99, (3, 9))}


FAMILIES = {
    "gpt2": (lambda: hf.GPT2Model(hf.GPT2Config(**SIZES, use_cache=False)), tokens),
    "llama": (lambda: hf.LlamaModel(hf.LlamaConfig(**SIZES, intermediate_size=64, use_cache=False)), tokens),
    "bert": (lambda: hf.BertModel(hf.BertConfig(**SIZES, intermediate_size=64)), tokens),
    "resnet": (
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])),
        lambda: {"pixel_values": torch.randn(4, 3, 16, 16)},
    ),
}


def _deep(model, config, **sizes):
    return lambda: model(config(**SIZES | {"num_hidden_layers": 3, "use_cache": False} | sizes))


def _bart():
    halves = {"layers": 3, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    return hf.BartModel(hf.BartConfig(d_model=32, vocab_size=99, use_cache=False, **sizes))


def _dit():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 8, "num_embeds_ada_norm": 10}
    return diffusers.DiTTransformer2DModel(num_layers=3, **sizes)


def _latents():
    steps, labels = torch.randint(10, (2, 3))
    return {"hidden_states": torch.randn(3, 4, 8, 8), "timestep": steps, "class_labels": labels}


_DECODER = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}

DEEP_FAMILIES = {
    "gpt2": (_deep(hf.GPT2Model, hf.GPT2Config), tokens),
    "llama": (_deep(hf.LlamaForCausalLM, hf.LlamaConfig, **_DECODER, tie_word_embeddings=True), tokens),
    "gemma2": (
        _deep(hf.Gemma2Model, hf.Gemma2Config, **_DECODER, num_hidden_layers=6, sliding_window=4),
        tokens,
    ),
    "mixtral": (
        _deep(
            hf.MixtralModel,
            hf.MixtralConfig,
            **_DECODER,
            num_local_experts=4,
            experts_implementation="batched_mm",
        ),
        tokens,
    ),
    "bert": (_deep(hf.BertModel, hf.BertConfig, intermediate_size=64), tokens),
    "bart": (_bart, lambda: tokens() | {"decoder_input_ids": torch.randint(99, (3, 5))}),
    "vit": (
        _deep(hf.ViTModel, hf.ViTConfig, intermediate_size=64, image_size=16, patch_size=8),
        lambda: {"pixel_values": torch.randn(3, 3, 16, 16)},
    ),
    "dit": (_dit, _latents),
}
"""These have three layers or more."""
