"""Training under Ray Train. Each worker finds the cluster that it is part of.

Leave the cluster some CPUs beyond those that the trainers reserve: builds need them.
"""

import os
import tempfile

os.environ.setdefault("RAY_AUTH_MODE", "token")  # Off by default before Ray 2.61, and read on import.

import ray.train.torch
import torch
from torch import nn

import raycompile


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(self.norm(x))))


def train():
    model = torch.compile(ray.train.torch.prepare_model(Block()), backend="raycompile")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        batch = torch.randn(32, 64, device=ray.train.torch.get_device())
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
    rank, stats = ray.train.get_context().get_world_rank(), raycompile.stats()
    shared = stats.deduplicated + stats.cache_hits
    kernels = f"{stats.compiled_remote} built, {shared} shared, {stats.compiled_local} built locally"
    print(f"Rank {rank}: loss {loss.item():.3f}, {kernels}")


ray.init()
gpus = int(ray.cluster_resources().get("GPU", 0))
with tempfile.TemporaryDirectory() as results:
    ray.train.torch.TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(
            num_workers=min(gpus, 2) or 2,
            use_gpu=gpus > 0,
            resources_per_worker={"CPU": 0.25, "GPU": min(gpus, 1)},
        ),
        run_config=ray.train.RunConfig(storage_path=results),
    ).fit()
