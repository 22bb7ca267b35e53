"""The cluster as one client sees it: connecting, up or down, and when to try again."""

from collections.abc import Callable

from raycompile.client.sidecar_process import SidecarProcess
from raycompile.jobs.protocol import ClusterSpec, Lost, NoClusterFound, Notice, Request, Status
from raycompile.jobs.toolchain import Toolchain
from raycompile.system.clock import AwakeClock

_SILENT_S = 10.0

# The sidecar keeps its own, shorter deadlines while it connects. This one is for a sidecar that is stuck.
_SILENT_WHILE_CONNECTING_S = 200.0

_FIRST_RETRY_S = 2.0
_LONGEST_RETRY_S = 30.0


class ClusterConnection:
    """Starts a client's sidecar, tracks the cluster's status and spaces out retries.

    Used from one thread. The sidecar's reader calls ``deliver``, which must get the notices to ``accept``.
    """

    def __init__(
        self, cluster: ClusterSpec, clock: AwakeClock, deliver: Callable[[SidecarProcess, list[Notice]], None]
    ) -> None:
        self.spec = cluster
        self._clock = clock
        self._deliver = deliver
        self._sidecar: SidecarProcess | None = None
        self._heard_at = 0.0
        self._retry_at = self._may_open_at = 0.0
        self._retry_s = _FIRST_RETRY_S

        self.status: Status | None = None
        """None unless the cluster is up."""

        self.down_because: str | None = None
        """The cause of the last failure, until the cluster answers again."""

        self.is_absent = False
        """There is none, and none is worth starting so far. The sidecar serves only the store."""

        self.was_ever_up = False

        self.up_since = 0.0

        self.has_store = False
        """Whether this sidecar has answered a store look-up. The first may wait for actors to start."""

    @property
    def is_open(self) -> bool:
        return self._sidecar is not None

    @property
    def is_retrying(self) -> bool:
        """Whether a sidecar is free to try the cluster, and does not only serve the store."""
        return self.is_open and self._clock.now() >= self._retry_at

    def has_workers(self, toolchain: Toolchain) -> bool:
        return self.status is not None and bool(self.status.workers.get(toolchain))

    def open(self) -> None:
        """Start a sidecar, unless there is one or the last failed by itself too recently."""
        if self._sidecar is not None or (now := self._clock.now()) < self._may_open_at:
            return
        retry_after_s = None if self.down_because is None else max(0.0, self._retry_at - now)
        try:
            self._sidecar = SidecarProcess(self.spec, self._deliver, retry_after_s=retry_after_s)
        except OSError as error:
            self.fail(Lost(f"the sidecar process did not start: {error}", is_clusters_fault=False))
        self._heard_at = self._clock.now()

    def send(self, request: Request) -> None:
        if self._sidecar is not None:
            self._sidecar.send(request)

    def accept(self, sidecar: SidecarProcess, notices: list[Notice]) -> list[Notice]:
        """Take in the notices and return them. Those from a sidecar that was closed are dropped."""
        if sidecar is not self._sidecar:
            return []
        self._heard_at = self._clock.now()
        for notice in notices:
            if isinstance(notice, NoClusterFound) and not notice.starts_one:
                self.is_absent, self.down_because = True, "there is none, and this host has no core to spare"
            elif isinstance(notice, NoClusterFound) and self.is_absent:
                self.is_absent, self.down_because = False, None
            elif isinstance(notice, Status):
                if self.status is None:
                    self.up_since = self._heard_at
                self.status, self.down_because, self.was_ever_up = notice, None, True
                self._retry_s = _FIRST_RETRY_S
        return notices

    def check_timeout(self) -> Lost | None:
        """A Lost notice if the sidecar has been silent for too long."""
        limit = _SILENT_WHILE_CONNECTING_S if self.status is None else _SILENT_S
        if self.is_open and not self.is_absent and self._clock.now() - self._heard_at > limit:
            return Lost(f"it has not answered for {limit:.0f} s")
        return None

    def fail(self, lost: Lost) -> None:
        if self.status is None:  # A cluster that was up a moment ago is tried again at once.
            self._retry_at = self._clock.now() + self._retry_s
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
        self._may_open_at = 0.0 if lost.is_clusters_fault else self._retry_at
        self.close()
        self.down_because = lost.cause

    def close(self) -> SidecarProcess | None:
        sidecar, self._sidecar, self.status, self.has_store = self._sidecar, None, None, False
        if self.is_absent:  # The next sidecar looks again.
            self.is_absent, self.down_because = False, None
        if sidecar is not None:
            sidecar.close()
        return sidecar
