"""Starts the private instance's only node: without the parts of Ray that it has no use for, and patiently."""

import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.cluster_utils import Cluster

_OBJECT_STORE_BYTES = 256 * 2**20
_POLL_S = 0.02

# `ray.init("auto")` joins the cluster of any process whose program has "raylet" in its name. The user's own
# program must not end up in this instance, so its raylet runs under another name.
_RAYLET_NAME = "raycompile-node"

# Two agents serve metrics and `runtime_env`. Each imports Ray, and the raylet ends if one is not up in 15 s.
# It insists on a command for each, but does not wait for one whose ports it is given. The last flag counts.
_NO_AGENTS = [
    "--dashboard_agent_command=sleep infinity",
    "--runtime_env_agent_command=sleep infinity",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--undefok=dashboard_agent_listen_port",  # Ray 2.52 lacks that flag.
    "--runtime_env_agent_port=1",
]


def recognize_its_raylet() -> None:
    """Let ``ray.init`` in this process find the node, which it looks for by the program's name."""
    from ray._private import services

    services._is_raylet_process = lambda command: bool(command) and Path(command[0]).name == _RAYLET_NAME


def start(folder: str) -> "Cluster":
    """This waits for as long as Ray's processes live. The caller must have a time limit."""
    from ray._private import services
    from ray._private.node import Node
    from ray._private.utils import get_num_cpus
    from ray.cluster_utils import Cluster

    (raylet := Path(folder, _RAYLET_NAME)).symlink_to(services.RAYLET_EXECUTABLE)
    start_process, get_node, processes = services.start_ray_process, services.get_node, list[Any]()

    def start_without_agents(command: list[str], *args: object, **kwargs: object) -> Any:
        flags = _NO_AGENTS if command[0] == str(raylet) else []
        processes.append((started := start_process([*command, *flags], *args, **kwargs)).process)
        return started

    def await_node(*args: object, **kwargs: object) -> Any:
        """Ray's own loop around this call gives up after 30 s."""
        while all(it.poll() is None for it in processes):
            with contextlib.suppress(RuntimeError):
                return get_node(*args, **kwargs)
            time.sleep(_POLL_S)
        raise ChildProcessError("one of Ray's processes ended as it started")

    # Ray waits for this server even with the dashboard off. It costs a second and 100 MB.
    Node.start_api_server = lambda *args, **kwargs: None
    services.RAYLET_EXECUTABLE = str(raylet)
    services.start_ray_process, services.get_node = start_without_agents, await_node
    cluster = Cluster(shutdown_at_exit=False)
    cluster.add_node(
        wait=False,
        num_cpus=max(1, min(len(os.sched_getaffinity(0)), int(get_num_cpus()))),
        object_store_memory=_OBJECT_STORE_BYTES,
        plasma_directory=None if os.access("/dev/shm", os.W_OK) else folder,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    return cluster
