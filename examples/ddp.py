"""Data-parallel training: `torchrun --standalone --nproc-per-node=2 ddp.py`.

The ranks need no set-up to share their work. On one machine they share a private Ray instance.
"""

import os

import torch
from torch import distributed, nn

import raycompile


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(self.norm(x))))


device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
model = Block().to(device)
model = torch.compile(nn.parallel.DistributedDataParallel(model), backend="raycompile")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

torch.manual_seed(rank := distributed.get_rank())
for _ in range(20):
    batch = torch.randn(32, 64, device=device)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()

stats = raycompile.stats()
shared = stats.deduplicated + stats.cache_hits
kernels = f"{stats.compiled_remote} built, {shared} shared, {stats.compiled_local} built locally"
print(f"Rank {rank}: loss {loss.item():.3f}, {kernels}\n", end="")
distributed.destroy_process_group()
