"""Connects a sidecar to Ray, and finds or starts the coordinator."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from raycompile._version import __version__
from raycompile.cluster.coordinator.ray_types import ActorHandle, ObjectRef
from raycompile.cluster.sidecar import authentication, discovery, private_instance, ray_node
from raycompile.cluster.sidecar.discovery import NoClusterError
from raycompile.jobs.protocol import Hello
from raycompile.system.processes import PACKAGE

NAMESPACE = "raycompile"

_JOIN_S = 9.0
_START_S = 90.0
_STUCK_S = 10.0
_MOST_COORDINATORS = 3
_ALIVE = 2  # In Ray's ActorTableData.ActorState.

# Nodes may have another release of raycompile, or none. The coordinator and its actors inherit this.
_SHIPPED = {"py_modules": [str(PACKAGE)], "excludes": ["__pycache__"], "config": {"eager_install": False}}

Deadline = Callable[[float, str], AbstractContextManager[None]]
"""Takes seconds and a cause, and exits the process if the block overruns: Ray cannot be interrupted."""


def release() -> str:
    """The version and a digest of the source. Only processes with equal ones share a coordinator."""
    digest = hashlib.sha256()
    for file in sorted(PACKAGE.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{__version__}-{digest.hexdigest()[:12]}"


def _keep_runtime_env_plain() -> None:
    """Stop Ray from adding to the ``runtime_env`` that we give it. Call this before Ray is imported.

    The coordinator will outlive this job, so it must inherit nothing from it. And under ``uv run``, or with
    a hook that sets ``working_dir``, Ray would upload this process's working folder, which is ``/``.
    """
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    for name in ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK"):
        os.environ.pop(name, None)


class Connection:
    """This process as a driver of the cluster, and as a client of its coordinator."""

    def __init__(self, hello: Hello, deadline: Deadline, on_found: Callable[[bool], None]) -> None:
        """``on_found`` is told whether the cluster is private. It may block to put off starting Ray."""
        self._release = release()
        self.client = os.urandom(8).hex()
        with deadline(_JOIN_S, "the cluster's address could not be looked up"):
            address = discovery.find(hello)
            check = None
            if address is not None and authentication.is_required(address, hello):
                check = authentication.Check(address)
        on_found(is_private := address is None)
        if is_private:
            private_instance.use_private_environment()
        _keep_runtime_env_plain()
        if address is None:
            with deadline(private_instance.START_S, "the private Ray instance did not start"):
                address = self._lease_private(hello.may_start)

        import ray

        is_ray_client = address.startswith("ray://")
        seconds = _START_S if is_private or is_ray_client else _JOIN_S
        if check is not None:
            with deadline(_JOIN_S, f"the cluster at {address} did not let us join"):
                check.wait()
        # With a wrong token, Ray 2.52 tries again and again instead of failing.
        with deadline(seconds, f"the cluster at {address} did not let us join or accept our token"):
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
        self._lease = private_instance.Lease(self._release, may_start)
        ray_node.recognize_its_raylet()  # Its slow import of Ray overlaps with the instance's start.
        address, os.environ["RAY_AUTH_TOKEN"] = self._lease.wait()
        return address

    def _join(self, hello: Hello, node: str, is_private: bool) -> ActorHandle:
        import ray
        from ray.exceptions import RayActorError

        for _ in range(_MOST_COORDINATORS):
            coordinator = self._coordinator()
            joining = coordinator.join.remote(self.client, hello, node, is_private)
            # A ray:// client, which has no node, cannot see an actor's state.
            if node and _is_stuck(coordinator, joining):
                ray.kill(coordinator)  # Frees its name for a new coordinator.
            try:
                self.store_service = ray.get(joining)  # The caller's deadline ends this wait.
            except RayActorError as error:  # The coordinator died, so the next try starts a new one.
                last_error = error
            else:
                return coordinator
        raise NoClusterError(f"the coordinator died or froze {_MOST_COORDINATORS} times: {last_error}")

    def _coordinator(self) -> ActorHandle:
        import ray

        from raycompile.cluster.coordinator.coordinator import ON_THE_HEAD, Coordinator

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


def _is_stuck(coordinator: ActorHandle, joining: ObjectRef) -> bool:
    """Wait for ``joining``, and say whether a live coordinator left it unanswered for too long."""
    import ray

    starting_at = time.monotonic()
    while not ray.wait([joining], timeout=_STUCK_S / 10)[0]:
        if coordinator._get_local_state() != _ALIVE:
            starting_at = time.monotonic()
        elif time.monotonic() - starting_at > _STUCK_S:
            return True
    return False
