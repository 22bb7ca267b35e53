"""The measured models: Hugging Face configs, with seeded random weights and no dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import transformers as hf

TUNED = "max-autotune-no-cudagraphs"


def _tokens(model, batch, length):
    return {"input_ids": torch.randint(model.config.vocab_size, (batch, length)), "use_cache": False}


def _gpt2(layers, batch, length):
    config = hf.GPT2Config(n_layer=layers, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = hf.GPT2LMHeadModel(config)
    return model, _tokens(model, batch, length)


def _bart():
    halves = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    model = hf.BartForConditionalGeneration(hf.BartConfig(d_model=768, dropout=0, **sizes))
    return model, _tokens(model, 4, 512)


def _llama(layers, width=2048, kv_heads=4, ffn=5632):
    config = hf.LlamaConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=kv_heads,
        intermediate_size=ffn,
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, _tokens(model, 4, 512)


def _llama_8b():
    return _llama(32, width=4096, kv_heads=8, ffn=14336)


def _llama_8b_decoding():
    """One more token for each of four sequences, after a prompt of 64."""
    model, inputs = _llama_8b()
    cache = hf.StaticCache(config=model.config, max_cache_len=1024)
    with torch.no_grad():
        model(inputs["input_ids"][:, :64], past_key_values=cache)
    token, position = inputs["input_ids"][:, 64:65].clone(), torch.full((4, 1), 64)
    return model, {"input_ids": token, "position_ids": position, "past_key_values": cache}


def _resnet():
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return model, {"pixel_values": torch.randn(32, 3, 224, 224, dtype=torch.bfloat16)}


def _resnet_training():
    model, inputs = _resnet()
    return model, {**inputs, "labels": torch.randint(1000, (32,))}


class _OneKernel(torch.nn.Module):
    def forward(self, x):
        return SimpleNamespace(logits=x.sin() * 2)


def _one_kernel():
    return _OneKernel(), {"x": torch.randn(1024)}


@dataclass(frozen=True)
class Workload:
    make: Callable
    trains: bool
    mode: str | None = None
    device: str = "cuda"

    def build(self):
        """The model and its keyword arguments."""
        torch.manual_seed(0)
        with torch.device(self.device):
            model, inputs = self.make()
        model.to(torch.bfloat16 if self.device == "cuda" else torch.float32).train(self.trains)
        if self.trains:
            inputs.setdefault("labels", inputs.get("input_ids"))
        return model, inputs

    def step(self, model, inputs):
        """Returns the logits, and then any gradients."""
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        with torch.set_grad_enabled(self.trains):
            output = model(**inputs)
        if self.trains:
            output.loss.backward()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return [output.logits, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


WORKLOADS = {
    "gpt2": Workload(lambda: _gpt2(12, 4, 512), trains=True),
    "bart": Workload(_bart, trains=False, mode=TUNED),
    "llama": Workload(lambda: _llama(4), trains=True, mode="max-autotune"),
    "llama-8b": Workload(_llama_8b, trains=True),
    "llama-8b-decoding": Workload(_llama_8b_decoding, trains=False, mode="reduce-overhead"),
    **{f"llama-{layers}": Workload(lambda it=layers: _llama(it), trains=True) for layers in (8, 32, 80)},
    "llama-1b": Workload(lambda: _llama(22), trains=False),
    "resnet50": Workload(_resnet, trains=False, mode="reduce-overhead"),
    "resnet50-training": Workload(_resnet_training, trains=True),
    "one-kernel": Workload(_one_kernel, trains=False, device="cuda" if torch.cuda.is_available() else "cpu"),
    "distilgpt2": Workload(lambda: _gpt2(6, 1, 128), trains=False, device="cpu"),
}
