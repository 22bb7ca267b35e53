"""Compile a GPT-2 with raycompile, check it against eager, and print what the cluster did.

It runs on the GPU if there is one. The weights are random, so nothing is downloaded.
"""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import raycompile

device = "cuda" if torch.cuda.is_available() else "cpu"
model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False)).to(device).eval()  # distilgpt2's shape
tokens = torch.randint(model.config.vocab_size, (1, 128), device=device)

with torch.no_grad():
    start = time.perf_counter()
    logits = torch.compile(model, backend="raycompile")(tokens).logits
    print(f"The first call took {time.perf_counter() - start:.1f} s on the {device} device.")
    torch.testing.assert_close(logits, model(tokens).logits, atol=1e-3, rtol=1e-3)
    print("The result matches eager.")

stats = raycompile.stats()
print(f"Built by Ray actors: {stats.compiled_remote}")
print(f"Built on this machine instead: {stats.compiled_local}", stats.fallback_reasons or "")
for kernel, seconds in stats.slowest[:3]:
    print(f"  {seconds:5.1f} s  {kernel}")
if "no_spare_core" in stats.fallback_reasons:
    print("Ray does not pay on fewer than four cores. RAYCOMPILE_ADDRESS=local starts it anyway.")
