"""Train a Llama from the first second, while the cluster compiles it. Then do the same with stock Inductor.

It plots each step's time against the clock, in steps.png or the file that you name. The model is small on a
CPU. Its weights are random, so nothing is downloaded.
"""

import sys
import time

import torch
from matplotlib import pyplot
from torch._inductor.utils import fresh_cache
from transformers import LlamaConfig, LlamaForCausalLM

import raycompile

device = "cuda" if torch.cuda.is_available() else "cpu"
layers, width, length = (32, 2048, 512) if device == "cuda" else (2, 128, 64)
config = LlamaConfig(
    hidden_size=width,
    intermediate_size=width * 11 // 4,
    num_hidden_layers=layers,
    num_attention_heads=width // 128,
    vocab_size=width * 8,
    use_cache=False,
)
with torch.device(device):
    model = LlamaForCausalLM(config).to(torch.bfloat16 if device == "cuda" else torch.float32)
    tokens = torch.randint(config.vocab_size, (4, length))


def train(compiled):
    """Yields the clock and the step's time, until 50 steps have run compiled."""
    began, compiled_steps = time.perf_counter(), 0
    while compiled_steps < 50:
        start, eager_calls = time.perf_counter(), raycompile.stats().eager_calls
        model.zero_grad()
        (loss := compiled(tokens, labels=tokens).loss).backward()
        loss.item()  # Waits for the GPU.
        compiled_steps += raycompile.stats().eager_calls == eager_calls
        yield time.perf_counter() - began, time.perf_counter() - start


raycompile.configure(background=True, store_mode="off")  # A second run is to be cold too.
for backend in ("raycompile", "inductor"):
    with fresh_cache():
        clock, seconds = zip(*train(torch.compile(model, backend=backend)), strict=True)
    print(f"{backend}: the first step ended at {clock[0]:.1f} s, and {len(clock) - 50} steps ran eagerly.")
    pyplot.semilogy(clock, seconds, ".", label=backend)
    raycompile.shutdown()

pyplot.gca().set(xlabel="Seconds since torch.compile", ylabel="Seconds for the step", xlim=0)
pyplot.legend()
pyplot.savefig(sys.argv[1] if sys.argv[1:] else "steps.png")
