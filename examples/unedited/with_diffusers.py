"""A diffusers pipeline with a compiled denoiser: `raycompile run python with_diffusers.py`."""

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
unet = UNet2DModel(sample_size=16, layers_per_block=1, **blocks)
pipeline = DDPMPipeline(unet, DDPMScheduler()).to("cuda" if torch.cuda.is_available() else "cpu")
pipeline.unet.compile()
print("Image:", pipeline(num_inference_steps=4, output_type="np").images.shape)
