"""Real models, for several steps, in each mode: cold and from the store, by name and under ``enable()``."""

import contextlib

import pytest
import torch
import transformers as hf
from torch._dynamo.utils import counters as torch_counters
from torch._inductor import cudagraph_trees

import raycompile
from tests.support.checks import assert_all_built_by_actors

pytestmark = [pytest.mark.usefixtures("on_cluster"), pytest.mark.timeout(900)]

STEPS = 5
MODES = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))


def train(model, forward, make_inputs):
    """Returns each step's logits, and each step's gradients."""
    logits, gradients = [], []
    for _ in range(STEPS):
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        output = forward(**make_inputs())
        logits.append(output.logits.detach().clone())
        output.loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    return logits, gradients


def decoder_training(compile_):
    def make_inputs():
        tokens = torch.randint(256, (2, 128), device="cuda")
        return {"input_ids": tokens, "labels": tokens, "use_cache": False}

    model = llama().cuda().bfloat16()
    return train(model, compile_(model), make_inputs)


def convolution_training(compile_):
    def make_inputs():
        images = torch.randn(8, 3, 32, 32, device="cuda", dtype=torch.bfloat16)
        return {"pixel_values": images, "labels": torch.randint(16, (8,), device="cuda")}

    config = hf.ResNetConfig(
        embedding_size=32, hidden_sizes=[32], depths=[2], layer_type="basic", num_labels=16
    )
    model = hf.ResNetForImageClassification(config).cuda().bfloat16()
    return train(model, compile_(model), make_inputs)


@torch.no_grad()
def generation(compile_):
    """The tokens are given, so that a near tie cannot send two runs different ways."""
    model, tokens = llama().cuda().bfloat16().eval(), torch.randint(256, (2, 8 + STEPS), device="cuda")
    cache = hf.StaticCache(config=model.config, max_cache_len=32)
    model(tokens[:, :8], past_key_values=cache)
    decode, logits = compile_(model), []
    for position in range(8, 8 + STEPS):
        torch.compiler.cudagraph_mark_step_begin()
        where = torch.full((2, 1), position, device="cuda")
        output = decode(tokens[:, position, None].clone(), position_ids=where, past_key_values=cache)
        logits.append(output.logits.clone())
    return logits, [layer.keys for layer in cache.layers]


def errors(results, references):
    """For each kind of result, the largest relative error of any step."""
    return [
        max(((got - wanted).float().norm() / wanted.float().norm()).item() for got, wanted in steps)
        for steps in map(zip, results, references)
    ]


@contextlib.contextmanager
def by_name():
    yield "raycompile"


@contextlib.contextmanager
def under_enable():
    raycompile.enable()
    yield "inductor"
    raycompile.disable()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("job", [decoder_training, generation, convolution_training])
def test_results_are_as_near_eager_as_stocks(empty_caches, new_machine, job, mode):
    def run(backend=None):
        torch.manual_seed(0)
        torch_counters.clear()
        with torch._inductor.config.patch({"test_configs.max_mm_configs": 3}):
            return job(lambda model: torch.compile(model, backend=backend, mode=mode) if backend else model)

    eager = run()
    stocks = errors(run("inductor"), eager)
    stocks_skips = torch_counters["inductor"]["cudagraph_skips"]

    def check(backend):
        for error, stocks_error in zip(errors(run(backend), eager), stocks, strict=True):
            assert error <= 1.5 * stocks_error + 1e-3
        assert torch_counters["inductor"]["cudagraph_skips"] == stocks_skips
        manager = cudagraph_trees.get_manager(0, create_if_none_exists=False)
        assert (manager is not None) == (mode in ("reduce-overhead", "max-autotune"))
        return raycompile.stats()

    for way in (by_name, under_enable):
        with way() as backend:
            empty_caches()
            cold = check(backend)
            assert_all_built_by_actors(3)
            assert cold.graph_cache_hits == 0
            assert (cold.benchmarked_remote > 0) == mode.startswith("max-autotune")

            new_machine()
            stored = check(backend)
            assert (stored.compiled_local, stored.fallback_reasons) == (0, {})
            assert stored.graph_cache_hits > 0
            assert torch_counters["inductor"]["fxgraph_cache_miss"] == 0
