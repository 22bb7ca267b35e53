"""Cases for a process that has `tests.support.cuda_stub`, which test_timings.py starts."""

import functools

import pytest
import torch
import transformers as hf
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import raycompile
from benchmarks.fast_decoder import Decoder
from benchmarks.speedrun import Speedrun, muon
from tests.support import fake_gpu
from tests.support.stub_driver import on_gpu, weights_on_gpu

pytestmark = pytest.mark.usefixtures("fake_h100", "on_cluster", "every_graph_is_sent")

BY_CALL = functools.partial(fake_gpu.compile_call, backend="raycompile")


def compile_model(model, *inputs, compile_=BY_CALL, **how):
    with FakeTensorMode(allow_non_fake_inputs=True):
        weights = weights_on_gpu(model, 0)
        inputs = [on_gpu(it, 0) for it in inputs]
    with (
        torch.nn.utils.stateless._reparametrize_module(model, weights),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        torch._inductor.config.patch(shape_padding=False),
    ):
        compile_(lambda: model(*inputs), **how)


@torch.no_grad()
def test_flex_attention_is_timed_on_a_full_block_mask(timed_here, code_of):
    def attend(q):
        return flex_attention(q, q + 1, q * 2, block_mask=mask)

    with FakeTensorMode(allow_non_fake_inputs=True):
        q = torch.empty(1, 2, 256, 16, dtype=torch.float16, device="cuda:0")
        counts, indices = (torch.empty(1, 1, *it, dtype=torch.int32, device="cuda:0") for it in ([2], [2, 2]))
    mask = BlockMask((256, 256), counts, indices, *[None] * 6, (128, 128), lambda b, h, q, k: q >= k)
    code_of(lambda: fake_gpu.compile_call(attend, "raycompile", q, options={"max_autotune": True}))
    assert len(timed_here) > 1
    assert [it.flatten().tolist() for it in timed_here[0][1].values() if it.numel()] == [[2, 2], [0, 1, 0, 1]]
    assert raycompile.stats().fallback_reasons == {"needs_real_inputs": 1}


@torch.no_grad()
def test_a_decoder_with_a_static_cache_is_cut_and_sent(code_of):
    model, inputs = Decoder(6, 256, 512, 512, 256), (torch.zeros(1, 1).long(), torch.zeros(1).long())
    code_of(lambda: compile_model(model, *inputs, options={"raycompile.pieces": "on"}))
    stats = raycompile.stats()
    assert (stats.pieces_reused > 0, stats.whole_reasons, stats.fallback_reasons) == (True, {}, {}), stats


def test_a_llamas_layers_are_sent_while_dynamo_traces(sent_graph_jobs, monkeypatch):
    fake_gpu.set_device(monkeypatch, 0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 512}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=12, use_cache=False)).bfloat16()
    raycompile.configure(pieces="on")
    compile_model(model, torch.zeros(2, 64).long(), compile_=fake_gpu.compile_frame)
    traced = [it.name for it in sent_graph_jobs if it.build.stage == "trace"]
    assert len(traced) == raycompile.stats().pieces_compiled >= 4, traced
    assert len([it for it in traced if "guessed" not in it]) == 1, traced  # The head.
    assert raycompile.stats().fallback_reasons == {}


def test_a_speedruns_model_and_optimizer_are_sent(code_of):
    tokens = torch.zeros(1, 256).long()
    code_of(lambda: compile_model(Speedrun(4, 128, 512), tokens, tokens, options={"raycompile.pieces": "on"}))
    with torch.no_grad():
        code_of(lambda: fake_gpu.compile_only(muon, *[(128, 256)] * 3, (), dtype=torch.bfloat16))
    stats = raycompile.stats()
    assert stats.fallback_reasons.keys() <= {"graph_traces_user_code"}, stats
    assert stats.pieces_compiled > 1, stats
