"""A client's record of one job, and the future that its caller holds."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job, Outcome
from raycompile.jobs.protocol import JobNotice, Priority, Submit
from raycompile.jobs.store_spec import StoreSpec
from raycompile.settings import Settings


@dataclass(frozen=True)
class BuildRequest:
    """A job to build, where its files go, and the settings that apply."""

    job: Job
    destination: Destination
    settings: Settings
    priority: Priority

    is_candidate: bool
    """Whether the job is a tuning candidate, which the graph can do without."""

    failures_folder: str
    """Where to save the job if it crashes or hangs."""

    store: StoreSpec | None = None

    worth_waiting_s: float = 0.0
    """For a graph: how long an awaited job may wait for an actor before the asker would be faster."""

    on_notice: Callable[[JobNotice], None] | None = None
    """Called on the client's thread, with what the cluster says of the job."""

    is_guess: bool = False
    """Whether its result may never be used. The asker counts it if it is."""


class Build(Future[float]):
    """Resolves to the seconds that the build took, once its files are in place."""

    def __init__(self, request: BuildRequest) -> None:
        super().__init__()
        self.request = request
        self.asked_at = time.monotonic()


class RejectedKernelError(Exception):
    """The compiler found fault with the kernel. The hooks raise what Inductor would have."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.detail)
        self.outcome = outcome


class BuildInProcessError(Exception):
    """No other process can build this job, and nothing suggests that it is unsafe to build in this one."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(eq=False)
class Ticket:
    """The state of one job for one destination folder, shared by every Build that asked for it."""

    id: int
    request: BuildRequest
    made_at: float
    builds: list[Build] = field(default_factory=list)

    awaited_at: float | None = None

    is_sent: bool = False

    started_at: float | None = None
    """When a cluster worker started the job. None unless one is running it."""

    interruptions: int = 0
    """How often the cluster was lost while a worker was running the job."""

    may_be_stored: bool = False
    """The store has been asked, and has not answered."""

    refusal: str | None = None
    """Why the job cannot be sent to the cluster, if it cannot."""

    failures: list[Outcome] = field(default_factory=list)
    """The failed tries. After a failure, one try remains: on this machine, with the real torch."""

    local_reason: str | None = None
    """The fallback reason, while a local builder is running the job."""

    locked_out_at: float | None = None
    """When the client first found another process holding the lock on the job's files."""

    @property
    def is_started(self) -> bool:
        return self.started_at is not None

    @property
    def name(self) -> tuple[str, str]:
        return ticket_name(self.request)

    def tell(self, notice: JobNotice) -> None:
        for build in self.builds:
            if build.request.on_notice is not None:
                build.request.on_notice(notice)

    def as_submit(self) -> Submit:
        """The message that sends this job to the cluster."""
        request, settings = self.request, self.request.settings
        limits = settings.compile_timeout_s, settings.max_workers, request.store
        return Submit(self.id, request.job, request.destination, request.priority, *limits)


def ticket_name(request: BuildRequest) -> tuple[str, str]:
    return request.job.key, request.destination.folder
