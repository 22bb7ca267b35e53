"""``torch.compile``'s ``mode`` and ``options``, checked and split into Inductor's and ours."""

from collections.abc import Mapping

import torch
from torch._inductor import config, list_mode_options

from raycompile.errors import SettingError
from raycompile.settings import OPTION_NAMES, OPTION_PREFIX, Settings, resolve, suggestion
from raycompile.torch_api.types import StockWrapper


def split_options(mode: str | None, options: Mapping[str, object] | None) -> tuple[StockWrapper, Settings]:
    """Stock's backend object for Inductor's share, and our settings."""
    ours = {name: value for name, value in (options or {}).items() if name.startswith(OPTION_PREFIX)}
    settings = resolve(ours)
    modes = list_mode_options()
    if mode and mode not in modes:
        raise SettingError(f"Unknown mode {mode!r}. {suggestion(str(mode), modes)}")
    stock = torch._TorchCompileInductorWrapper(mode, {}, None)
    for name, value in (options or {}).items():
        if name not in ours:
            _apply(stock, name, value)
    # Some of stock's set-up depends on the options as a whole.
    return torch._TorchCompileInductorWrapper(None, stock.config, None), settings


def _apply(stock: StockWrapper, name: str, value: object) -> None:
    try:
        stock.apply_options({name: value})
    except RuntimeError as error:
        known = list(config.get_config_copy())
        if name.replace("-", "_") in known:
            raise SettingError(f"Bad value {value!r} for option {name!r}. {error}") from None
        raise SettingError(f"Unknown option {name!r}. {suggestion(name, [*known, *OPTION_NAMES])}") from None
