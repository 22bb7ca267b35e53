"""A client's record of one job, and the future that its caller holds."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job, Outcome
from raycompile.jobs.protocol import Priority
from raycompile.jobs.store_spec import StoreSpec
from raycompile.settings import Settings


@dataclass(frozen=True)
class BuildRequest:
    job: Job
    destination: Destination
    settings: Settings
    priority: Priority

    is_candidate: bool
    """It is for tuning, so the graph can do without it."""

    failures_folder: str
    """Where to save the job if it crashes or hangs."""

    store: StoreSpec | None = None


class Build(Future[float]):
    """Resolves to the seconds that the build took, once its files are in place."""

    def __init__(self, order: BuildRequest) -> None:
        super().__init__()
        self.order = order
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
    """Every build of one job into one folder."""

    id: int
    order: BuildRequest
    made_at: float
    builds: list[Build] = field(default_factory=list)

    awaited_at: float | None = None

    is_sent: bool = False

    started_at: float | None = None
    """Set while a worker has it."""

    interruptions: int = 0
    """How often the cluster was lost while a worker had it."""

    may_be_stored: bool = False
    """The store has been asked, and has not answered."""

    refusal: str | None = None
    """Why it is not for the cluster at all."""

    failures: list[Outcome] = field(default_factory=list)
    """After the first, only the last try is left: here, with real torch."""

    local_reason: str | None = None
    """Set while a local builder has it."""

    locked_out_at: float | None = None
    """When it first found another process building the same files."""

    @property
    def is_started(self) -> bool:
        return self.started_at is not None

    @property
    def name(self) -> tuple[str, str]:
        return ticket_name(self.order)


def ticket_name(order: BuildRequest) -> tuple[str, str]:
    return order.job.key, order.destination.folder
