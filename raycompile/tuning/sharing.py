"""How ranks and jobs come to one result for a tuning decision. This imports nothing of Inductor."""

import contextlib
import functools
import json
import logging
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from raycompile.client.calls import NoAnswerError
from raycompile.client.client import Client
from raycompile.compilation.store_client import StoreClient
from raycompile.jobs.questions import Claim, Publish
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.report.store_use import store_use

log = logging.getLogger(__name__)


class Result(NamedTuple):
    value: Any
    """Anything that JSON can hold, so that any rank can use it."""
    is_trusted: bool


def gpu_model(index: int) -> tuple[object, ...]:
    """What a key needs of the GPU with this index."""
    properties = torch.cuda.get_device_properties(index)
    versions = torch.version.cuda, torch.version.hip, _driver_version()
    return properties.name, properties.multi_processor_count, *versions


@functools.cache
def _driver_version() -> list[str]:
    with contextlib.suppress(OSError):
        return re.findall(r"\d+\.[\d.]+", Path("/proc/driver/nvidia/version").read_text())[:1]
    return []


def stored(store: StoreClient, key: str) -> Result | None:
    value = store.fetch("tuning", key)
    return None if value is None else Result(json.loads(value), is_trusted=True)


def claim(client: Client, key: str) -> Result | None:
    """Another rank's result, or None once the decision is this rank's to make. Raises NoAnswerError."""
    began, published = time.monotonic(), client.call(Claim(key)).result()
    activity.note_wait("the coordinator" if published is None else "a tuning result that it shares", began)
    return None if published is None else Result(*json.loads(published))


def publish(client: Client, store: StoreClient | None, key: str, own: Result, waits: bool = False) -> Result:
    """Returns the result that all ranks use, which is the first. It ``waits`` for a starting cluster."""
    counters.add("decisions_made")
    store_use.untrusted_results += not own.is_trusted
    standing = offered = json.dumps(own)
    with contextlib.suppress(NoAnswerError):
        standing = ((waits or client.is_up) and client.call(Publish(key, offered)).result()) or offered
    if store is not None and own.is_trusted and standing == offered:
        store.put("tuning", key, json.dumps(own.value).encode())
    log.debug("decided %s: %s", key, standing)
    return Result(*json.loads(standing))
