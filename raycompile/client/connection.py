"""The cluster as one client sees it: connecting, up or down, and when to try again."""

from collections.abc import Callable

from raycompile.client.sidecar_process import SidecarProcess
from raycompile.jobs.protocol import Lost, Notice, Request, Status
from raycompile.jobs.toolchain import Toolchain
from raycompile.system.clock import AwakeClock

_SILENT_S = 10.0

# The sidecar keeps its own, shorter deadlines while it connects. This one is for a sidecar that is stuck.
_SILENT_WHILE_CONNECTING_S = 200.0

_FIRST_RETRY_S = 2.0
_LONGEST_RETRY_S = 30.0


class ClusterConnection:
    """Used from one thread. Sidecars report through ``deliver``, and that thread hands it to ``accept``."""

    def __init__(
        self, address: str | None, clock: AwakeClock, deliver: Callable[[SidecarProcess, list[Notice]], None]
    ) -> None:
        self._address = address
        self._clock = clock
        self._deliver = deliver
        self._link: SidecarProcess | None = None
        self._heard_at = 0.0
        self._retry_at = 0.0
        self._retry_s = _FIRST_RETRY_S

        self.status: Status | None = None
        """None unless the cluster is up."""

        self.down_because: str | None = None
        """Set from a failure until the cluster next answers."""

        self.was_ever_up = False

        self.up_since = 0.0

        self.has_store = False
        """This sidecar has answered a look-up. The first may have to wait for actors to start."""

    @property
    def is_open(self) -> bool:
        return self._link is not None

    def has_workers(self, toolchain: Toolchain) -> bool:
        return self.status is not None and bool(self.status.workers.get(toolchain))

    def open(self) -> None:
        """Start a sidecar, unless there is one or the last failed too recently."""
        if self._link is not None or self._clock.now() < self._retry_at:
            return
        try:
            self._link = SidecarProcess(self._address, self._deliver)
        except OSError as error:
            self.fail(f"the sidecar process did not start: {error}")
        self._heard_at = self._clock.now()

    def send(self, request: Request) -> None:
        if self._link is not None:
            self._link.send(request)

    def accept(self, link: SidecarProcess, notices: list[Notice]) -> list[Notice]:
        """The notices that still count."""
        if link is not self._link:
            return []
        self._heard_at = self._clock.now()
        for notice in notices:
            if isinstance(notice, Status):
                if self.status is None:
                    self.up_since = self._heard_at
                self.status, self.down_because, self.was_ever_up = notice, None, True
                self._retry_s = _FIRST_RETRY_S
        return notices

    def silence(self) -> Lost | None:
        limit = _SILENT_WHILE_CONNECTING_S if self.status is None else _SILENT_S
        if self._link is not None and self._clock.now() - self._heard_at > limit:
            return Lost(f"it has not answered for {limit:.0f} s")
        return None

    def fail(self, cause: str) -> None:
        if self.status is None:  # A cluster that was up a moment ago is tried again at once.
            self._retry_at = self._clock.now() + self._retry_s
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
        self.down_because = cause
        self.close()

    def close(self) -> SidecarProcess | None:
        link, self._link, self.status, self.has_store = self._link, None, None, False
        if link is not None:
            link.close()
        return link
