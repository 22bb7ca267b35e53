"""Runs `torchtitan.train` on the CPU, which it does not support. Its device has no statistics."""

import runpy
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule

if __name__ == "__main__":
    torch._utils._get_available_device_type = lambda: "cpu"
    vars(torch.cpu).update(
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
        current_device=lambda: 0,
        memory_stats=lambda _: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    FSDPModule.set_gradient_divide_factor = lambda *_: None  # Gloo cannot scale as it sums.
    runpy.run_module("torchtitan.train", run_name="__main__")
