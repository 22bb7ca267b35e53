"""The measured models, with seeded random weights and no dropout. Some need the `benchmarks` extra."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import transformers as hf

TUNED = "max-autotune-no-cudagraphs"


class _Output(NamedTuple):
    logits: torch.Tensor
    loss: torch.Tensor | None = None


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


def _llama(layers, width=2048, kv_heads=4, ffn=5632, **how):
    config = hf.LlamaConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=kv_heads,
        intermediate_size=ffn,
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **how)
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


def _fast_decoder():
    """It decodes the token at position 200. As in gpt-fast, coordinate descent is on for the process."""
    from benchmarks.fast_decoder import Decoder

    torch._inductor.config.coordinate_descent_tuning = True
    return Decoder(), {"token": torch.randint(32000, (1, 1)), "position": torch.tensor([200])}


def _speedrun():
    """One sequence of 8,192 tokens, with documents of 500 on average."""
    from benchmarks.speedrun import END_OF_TEXT, Speedrun

    tokens = torch.randint(50257, (1, 8192)).masked_fill(torch.rand(1, 8192) < 0.002, END_OF_TEXT)
    return Speedrun(), {"input_ids": tokens, "labels": tokens.roll(-1)}


def _muon():
    from benchmarks.speedrun import muon

    return muon


def _llama_with_lora():
    """Adapters on all linear layers, and checkpointing."""
    import peft

    model, inputs = _llama(16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # Its hook breaks the graph, and is needless without reentrance.
    return model, inputs


def _llama_with_float8():
    from torchao.float8 import convert_to_float8_training

    model, inputs = _llama(16)
    return convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head"), inputs


def _llama_with_liger():
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return _llama(16)


def _mesh_of_four(model):
    """As rank 0, on a process group that communicates nothing."""
    from torch.distributed.tensor import DeviceMesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    with torch.device("cpu"):
        return DeviceMesh(model.device.type, list(range(4)))


def _llama_sharded():
    from torch.distributed.fsdp import fully_shard

    model, inputs = _llama(16)
    mesh = _mesh_of_four(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model, inputs


class _ByBlock(torch.nn.Module):
    """Each block is compiled by itself, inside FSDP's hooks. Several of these can share one model."""

    def __init__(self, model, backend):
        super().__init__()
        self.model = model
        self._compiled = {it: torch.compile(it.forward, backend=backend) for it in model.model.layers}

    def forward(self, **inputs):
        for block, forward in self._compiled.items():
            block.forward = forward
        output = self.model(**inputs)
        for block in self._compiled:
            del block.forward
        return output


def _llama_tensor_parallel():
    from torch.distributed.tensor import parallel

    model, inputs = _llama(16)
    mesh = _mesh_of_four(model)
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    plan = {f"{name}_proj": parallel.ColwiseParallel() for name in columns}
    plan |= {f"{name}_proj": parallel.RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    for layer in model.model.layers:
        parallel.parallelize_module(layer, mesh, plan, src_data_rank=None)
    return model, inputs


def _moe():
    config = hf.Qwen3MoeConfig(
        vocab_size=32000,
        hidden_size=2048,
        num_hidden_layers=16,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=768,
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, _tokens(model, 4, 512)


class _Classifier(torch.nn.Module):
    def __init__(self, name, **how):
        import timm

        super().__init__()
        self.model = timm.create_model(name, **how)

    def forward(self, pixel_values, labels):
        logits = self.model(pixel_values)
        return _Output(logits, torch.nn.functional.cross_entropy(logits, labels))


def _timm(name, **how):
    images = torch.randn(32, 3, 224, 224, dtype=torch.bfloat16)
    return _Classifier(name, **how), {"pixel_values": images, "labels": torch.randint(1000, (32,))}


def _flux():
    """1,024 tokens of image and 256 of text."""
    import diffusers

    torch.set_default_dtype(torch.bfloat16)
    model = diffusers.FluxTransformer2DModel()
    shapes = {"hidden_states": (1, 1024, 64), "encoder_hidden_states": (1, 256, 4096), "timestep": (1,)}
    shapes |= {"pooled_projections": (1, 768), "img_ids": (1024, 3), "txt_ids": (256, 3)}
    inputs = {name: torch.rand(shape) for name, shape in shapes.items()}
    torch.set_default_dtype(torch.float32)
    return model, inputs


def _resnet():
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return model, {"pixel_values": torch.randn(32, 3, 224, 224, dtype=torch.bfloat16)}


def _resnet_training():
    model, inputs = _resnet()
    return model, {**inputs, "labels": torch.randint(1000, (32,))}


class _OneKernel(torch.nn.Module):
    def forward(self, x):
        return _Output(x.sin() * 2)


def _one_kernel():
    return _OneKernel(), {"x": torch.randn(1024)}


def _one_layer():
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(
            n_layer=1, n_embd=256, n_head=4, vocab_size=1000, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
    )
    return model, _tokens(model, 4, 64)


_optimizers = {}
"""By the compiled model that each belongs to."""


@dataclass(frozen=True)
class Workload:
    make: Callable
    trains: bool
    mode: str | None = None
    device: str = "cuda"

    further_lengths: tuple[int, ...] = ()
    """The cold start also takes a step at each of these."""
    make_optimizer: Callable | None = None
    """Returns a function for the model's ``update``, which is compiled too."""
    is_by_block: bool = False

    def compile(self, model, backend):
        if self.is_by_block:
            return _ByBlock(model, backend)
        compiled = torch.compile(model, backend=backend, mode=self.mode)
        if self.make_optimizer:
            _optimizers[compiled] = torch.compile(self.make_optimizer(), backend=backend, dynamic=False)
        return compiled

    def build(self):
        """The model and its keyword arguments."""
        torch.manual_seed(0)
        with torch.device(self.device):
            model, inputs = self.make()
        model.to(torch.bfloat16 if self.device == "cuda" else torch.float32).train(self.trains)
        if self.trains:
            inputs.setdefault("labels", inputs.get("input_ids"))
        return model, inputs

    def first_steps(self, model, inputs):
        self.step(model, inputs)
        for length in self.further_lengths:
            tokens = inputs["input_ids"][:, :length].clone()
            self.step(model, {**inputs, "input_ids": tokens, "labels": tokens})

    def step(self, model, inputs):
        """Returns the logits, and then any gradients."""
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        with torch.set_grad_enabled(self.trains):
            output = model(**inputs)
        if isinstance(output, torch.Tensor | tuple):
            output = _Output(*output) if isinstance(output, tuple) else _Output(output)
        if self.trains:
            output.loss.backward()
        if model in _optimizers:
            model.update(_optimizers[model])
        if self.device == "cuda":
            torch.cuda.synchronize()
        logits = output.logits if hasattr(output, "logits") else output.sample
        logits = output.loss if logits is None else logits  # Liger's fused loss makes no logits.
        return [logits, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


WORKLOADS = {
    "gpt2": Workload(lambda: _gpt2(12, 4, 512), trains=True),
    "bart": Workload(_bart, trains=False, mode=TUNED),
    "llama": Workload(lambda: _llama(4), trains=True, mode="max-autotune"),
    "llama-8b": Workload(_llama_8b, trains=True),
    "llama-8b-decoding": Workload(_llama_8b_decoding, trains=False, mode="reduce-overhead"),
    **{f"llama-{layers}": Workload(lambda it=layers: _llama(it), trains=True) for layers in (8, 16, 32, 80)},
    "llama-16-lora": Workload(_llama_with_lora, trains=True, further_lengths=(384, 256)),
    "llama-16-float8": Workload(_llama_with_float8, trains=True),
    "llama-16-tensor-parallel": Workload(_llama_tensor_parallel, trains=True),
    "llama-16-sharded": Workload(_llama_sharded, trains=True, is_by_block=True),
    "llama-16-liger": Workload(_llama_with_liger, trains=True),
    "llama-16-flex": Workload(lambda: _llama(16, attn_implementation="flex_attention"), trains=True),
    "fast-decoder": Workload(_fast_decoder, trains=False, mode="reduce-overhead"),
    "speedrun": Workload(_speedrun, trains=True, make_optimizer=_muon),
    "moe": Workload(_moe, trains=True),
    "vit": Workload(lambda: _timm("vit_large_patch16_224"), trains=True),
    "convnext": Workload(lambda: _timm("convnext_base", drop_path_rate=0.2), trains=True),
    "flux": Workload(_flux, trains=False),
    "llama-1b": Workload(lambda: _llama(22), trains=False),
    "resnet50": Workload(_resnet, trains=False, mode="reduce-overhead"),
    "resnet50-training": Workload(_resnet_training, trains=True),
    "one-kernel": Workload(_one_kernel, trains=False, device="cuda" if torch.cuda.is_available() else "cpu"),
    "one-layer": Workload(_one_layer, trains=False, device="cpu"),
    "distilgpt2": Workload(lambda: _gpt2(6, 1, 128), trains=False, device="cpu"),
}
