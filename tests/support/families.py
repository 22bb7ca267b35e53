"""One tiny model of each of several families, and its inputs."""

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
