"""From a sidecar's start to a coordinator that answers."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import raycompile
from raycompile.cluster import discovery, private
from raycompile.cluster.discovery import NoClusterError
from raycompile.jobs.protocol import Hello

NAMESPACE = "raycompile"

_JOIN_S = 9.0
_START_S = 90.0
_STUCK_S = 10.0
_ALIVE = 2  # In Ray's ActorTableData.ActorState.

_PACKAGE = Path(raycompile.__file__).parent

# Nodes may have another release of raycompile, or none. The coordinator and its actors inherit this.
_SHIPPED = {"py_modules": [str(_PACKAGE)], "excludes": ["__pycache__"], "config": {"eager_install": False}}

Deadline = Callable[[float, str], AbstractContextManager[None]]
"""Gives up with the cause unless the block ends in so many seconds. Ray's calls cannot be interrupted."""


def release() -> str:
    """Names this code. Processes share a coordinator only if they run the same, edits included."""
    digest = hashlib.sha256()
    for file in sorted(_PACKAGE.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{raycompile.__version__}-{digest.hexdigest()[:12]}"


class Connection:
    """This process as a driver of the cluster, and as a client of its coordinator."""

    def __init__(self, hello: Hello, deadline: Deadline, on_found: Callable[[bool], None]) -> None:
        """``on_found`` is told whether the cluster is the private one, and may hold up all that is slow."""
        self._release = release()
        self.client = os.urandom(8).hex()
        # The coordinator will outlive this job, so it must inherit nothing from it.
        os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
        with deadline(_JOIN_S, "the cluster's address could not be looked up"):
            address = discovery.find(hello)
        on_found(is_private := address is None)
        if address is None:
            with deadline(_START_S, "the private Ray instance did not start"):
                address = self._lease_private(hello.may_start)

        import ray

        is_ray_client = address.startswith("ray://")
        seconds = _START_S if is_private or is_ray_client else _JOIN_S
        with deadline(seconds, f"the cluster at {address} did not let us join"):
            try:
                ray.init(
                    address,
                    namespace=NAMESPACE,
                    runtime_env=None if is_private else _SHIPPED,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            except Exception as error:
                raise NoClusterError(f"cannot join the cluster at {address}: {error}") from error
        node = "" if is_ray_client else ray.get_runtime_context().get_node_id()
        with deadline(_START_S, f"the coordinator did not start on the cluster at {address}"):
            self.coordinator = self._join(hello, node, is_private)

    def _lease_private(self, may_start: bool) -> str:
        private.use_private_environment()
        self._lease = private.Lease(self._release, may_start)
        import ray  # noqa: F401  # While the instance starts.

        address, os.environ["RAY_AUTH_TOKEN"] = self._lease.wait()
        return address

    def _join(self, hello: Hello, node: str, is_private: bool) -> Any:
        import ray
        from ray.exceptions import GetTimeoutError, RayActorError

        deaths = 0
        while True:
            coordinator = self._coordinator()
            try:
                joining = coordinator.join.remote(self.client, hello, node, is_private)
                self.shelves = ray.get(joining, timeout=_STUCK_S)
                break
            except GetTimeoutError:
                # One that Ray has not started yet is left alone. A stuck one would keep its name for ever.
                if coordinator._get_local_state() == _ALIVE:
                    ray.kill(coordinator)
            except RayActorError:  # It died under its name, which is now free.
                if (deaths := deaths + 1) == 3:
                    raise
        return coordinator

    def _coordinator(self) -> Any:
        import ray

        from raycompile.cluster.coordinator import ON_THE_HEAD, Coordinator

        name = f"coordinator-{self._release}"
        try:
            return ray.get_actor(name)
        except ValueError:
            pass
        options = ray.remote(Coordinator).options(
            name=name,
            get_if_exists=True,
            lifetime="detached",
            **ON_THE_HEAD,
            max_concurrency=100_000,  # Every client keeps one call waiting.
        )
        return options.remote()
