"""The messages between a client, its sidecar and the coordinator. questions.py has what a Call can ask."""

import enum
from dataclasses import dataclass, field

from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job, Outcome
from raycompile.jobs.questions import Question
from raycompile.jobs.store_spec import StoreSpec
from raycompile.jobs.toolchain import Toolchain

WARM_WORKERS = 8
"""How many keep up with one process's codegen. More start when jobs queue, and each holds about 100 MB."""


class Priority(enum.IntEnum):
    AWAITED = 0

    SLOW = 1
    """Needed, and likely to take long. Left to the end, it would keep everyone waiting on one core."""

    NEEDED = 2
    SPECULATIVE = 3


# From the client. A ticket is the client's own number for one request.


@dataclass(frozen=True)
class Hello:
    """The first message to a sidecar."""

    address: str | None

    own_cluster: str | None
    """The address of the cluster that the client's process is part of."""

    runtime_env: str
    """JSON: the parts of that process's ``runtime_env`` which decide what is installed."""

    name: str = ""
    """How ``raycompile status`` shows the client."""

    may_start: bool = True
    """Whether a private instance may be started."""


@dataclass(frozen=True)
class StartWorkers:
    """Jobs are coming: have workers ready for a while."""

    toolchain: Toolchain
    workers: int

    header: Job | None = None
    """Precompiles the header that they will need. Each node with a worker does it."""


@dataclass(frozen=True)
class Submit:
    ticket: int
    job: Job
    destination: Destination
    priority: Priority
    timeout_s: float
    max_workers: int
    store: StoreSpec | None = None


@dataclass(frozen=True)
class Promote:
    ticket: int
    priority: Priority


@dataclass(frozen=True)
class Cancel:
    ticket: int


@dataclass(frozen=True)
class CounterUpdate:
    """What was added to the client's counters."""

    news: dict[str, int]


@dataclass(frozen=True)
class Call:
    """Gets one Reply. Unlike a Submit, it is not sent again after a failure."""

    number: int
    question: Question[object]


Request = StartWorkers | Submit | Promote | Cancel | CounterUpdate | Call

# To the client.


@dataclass(frozen=True)
class Status:
    """Comes at least once a second, so it also shows that the cluster is alive."""

    workers: dict[Toolchain, int] = field(default_factory=dict)
    """How many workers could take a job, by toolchain."""

    workers_here: int = 0
    """How many workers share the client's machine."""

    unfit: dict[Toolchain, str] = field(default_factory=dict)
    """The toolchains that no node has, and what differs."""

    trouble: str = ""
    """Why the last worker failed to start, if it did."""


@dataclass(frozen=True)
class Started:
    ticket: int


@dataclass(frozen=True)
class Requeued:
    ticket: int


@dataclass(frozen=True)
class Finished:
    ticket: int
    outcome: Outcome

    joined: bool = False
    """The build was done for another ticket."""

    archive: object = None
    """From the coordinator, a reference to some archives. The sidecar installs one, and passes on none."""

    position: int = 0
    """Which one."""

    is_late: bool = False
    """That build had just ended."""

    from_store: bool = False


@dataclass(frozen=True)
class NotStored:
    ticket: int


@dataclass(frozen=True)
class StoreTrouble:
    cause: str


@dataclass(frozen=True)
class NoClusterFound:
    """No cluster was named or found."""


@dataclass(frozen=True)
class AlarmSet:
    """From a sidecar to its owner: what has gone wrong, if SIGALRM should end the sidecar from now on."""

    cause: str


@dataclass(frozen=True)
class Lost:
    """A sidecar's last message."""

    cause: str


@dataclass(frozen=True)
class Reply:
    number: int
    answer: object = None
    error: str = ""


Notice = Status | Started | Requeued | Finished | NotStored | StoreTrouble | NoClusterFound | Reply | Lost
