"""Runs one more node of a local cluster, until it is killed. It needs Ray, and nothing of raycompile.

`ray start --address` refuses to run a node that is bound to loopback.
"""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    params = RayParams(
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
        **json.loads(sys.argv[1]),
    )
    Node(params, head=False, shutdown_at_exit=False, spawn_reaper=False)
    print("Ray runtime started", flush=True)
    signal.pause()
