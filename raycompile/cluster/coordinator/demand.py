"""Whether others wait for CPUs that our idle actors hold."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import ray

log = logging.getLogger(__name__)

_TIMEOUT_S = 2


def usage() -> Any:
    """What Ray's autoscaler reads, or None. Ray has no public call for it. This blocks."""
    try:
        return ray._private.worker.global_worker.gcs_client.get_all_resource_usage(
            _TIMEOUT_S
        ).resource_usage_data
    except Exception:
        log.debug("cannot read the cluster's demand", exc_info=True)
        return None


def nodes_wanted(data: Any, idle_cpus: Mapping[str, int], own_pending: int) -> set[str]:
    """The nodes on which something that waits would fit, if it had the ``idle_cpus`` there."""
    wanted, shapes = set(), list(_waiting(data, own_pending))
    for node in data.batch:
        if idle := idle_cpus.get(name := node.node_id.hex()):
            free = {**node.resources_available, "CPU": node.resources_available.get("CPU", 0) + idle}
            if any(all(free.get(it, 0) >= shape[it] for it in shape) for shape in shapes):
                wanted.add(name)
    return wanted


def _waiting(data: Any, own_pending: int) -> Iterator[Mapping[str, float]]:
    """Our own pending actors look like anyone's request for one CPU."""
    single = 0
    for demand in data.resource_load_by_shape.resource_demands:
        count = demand.num_ready_requests_queued + demand.backlog_size
        if demand.shape.get("CPU") == 1:
            single += count
            count = min(count, single - own_pending)
        if count > 0 and demand.shape.get("CPU"):
            yield demand.shape
    for group in data.placement_group_load.placement_group_data:
        yield from (it.unit_resources for it in group.bundles if it.unit_resources.get("CPU"))
