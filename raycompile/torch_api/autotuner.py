"""The configs of Inductor's ``CachingAutotuner``, the object that stands for one Triton kernel."""

import copy
import json

from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.torch_api.types import TritonConfig


def fix_config(kernel: CachingAutotuner, config: TritonConfig) -> None:
    """Leave a kernel that is not yet loaded with one config, and with no tuning to do."""
    kernel.configs = [config]
    kernel.inductor_meta.update(coordinate_descent_tuning=False, dynamic_scale_rblock=False)


def config_to_json(config: TritonConfig) -> str:
    return json.dumps([config.kwargs, config.num_warps, config.num_stages], sort_keys=True, default=repr)


def config_from_json(description: str, like: TritonConfig) -> TritonConfig:
    """The fields that JSON leaves out are copied from ``like``."""
    config = copy.deepcopy(like)
    kwargs, config.num_warps, config.num_stages = json.loads(description)
    config.kwargs.update(kwargs)
    return config
