"""A training loop under accelerate. Any of these runs it:

raycompile run python with_accelerate.py
raycompile run accelerate launch with_accelerate.py
raycompile run torchrun --nproc-per-node=2 with_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        return x + self.layers(x)


accelerator = Accelerator(dynamo_backend="inductor", cpu=not torch.cuda.is_available())
model = Block()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for batch in torch.randn(4, 32, 64, device=accelerator.device):
    optimizer.zero_grad()
    accelerator.backward(loss := nn.functional.mse_loss(model(batch), batch))
    optimizer.step()
accelerator.print("Loss:", loss.item())
accelerator.end_training()
