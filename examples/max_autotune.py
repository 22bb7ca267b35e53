"""Tune a model's GEMMs, and record the compile. Afterwards, `raycompile report` shows the winners.

On a GPU, a tuning actor times the candidates. On the CPU, actors build them and this process times them.
"""

import torch
import torch._inductor.config
from torch import nn

import raycompile

raycompile.configure(record=True)

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).to(device, dtype).eval()
batch = torch.randn(256, 512, device=device, dtype=dtype)

# Inductor tunes GEMMs on the CPU only if their weights are frozen.
torch._inductor.config.freezing = device == "cpu"
with torch.no_grad():
    result = torch.compile(model, backend="raycompile", mode="max-autotune-no-cudagraphs")(batch)
    torch.testing.assert_close(result, model(batch), atol=2e-2, rtol=2e-2)

stats = raycompile.stats()
print(f"The result matches eager. Candidates timed: {stats.benchmarked_remote + stats.benchmarked_local}")
