"""Lightning: `raycompile run python with_lightning.py`."""

import lightning
import torch
from torch import nn


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 16), nn.GELU(), nn.Linear(16, 64))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(max_steps=4, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(torch.compile(Autoencoder()), torch.utils.data.DataLoader(torch.randn(128, 64), batch_size=32))
print("Steps:", trainer.global_step)
