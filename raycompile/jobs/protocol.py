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
    """The order in which jobs are built, lowest first."""

    AWAITED = 0

    SLOW = 1
    """Needed, and likely to take long. Left to the end, it would keep everyone waiting on one core."""

    NEEDED = 2
    SPECULATIVE = 3


# From the client. A ticket is the client's own number for one request.


@dataclass(frozen=True)
class ClusterSpec:
    """Which cluster to use, and on what terms. The first two fields are the settings of those names."""

    address: str | None = None
    allow_unauthenticated: bool = False
    insists: bool = False
    """If none is named or found, a private instance starts even on a host that has no core to spare."""


@dataclass(frozen=True)
class Hello:
    """The first message to a sidecar."""

    cluster: ClusterSpec

    own_cluster: str | None
    """The address of the cluster that the client's process is part of."""

    runtime_env: str
    """JSON: the parts of that process's ``runtime_env`` which decide what is installed."""

    name: str = ""
    """How ``raycompile status`` shows the client."""

    may_start: bool = True
    """Whether a private instance may be started."""
    retry_after_s: float | None = None
    """Set if the cluster has just failed. The sidecar serves the store meanwhile, from this machine."""


@dataclass(frozen=True)
class StartWorkers:
    """Jobs are coming: have workers ready for a while."""

    toolchain: Toolchain
    workers: int

    header: Job | None = None
    """A job that precompiles the header for the coming jobs. It runs on each node with a worker."""

    is_worth_a_cluster: bool = False
    """Whether a private instance is to start for them even on a host with few cores."""


@dataclass(frozen=True)
class Submit:
    """Asks for one job to be built."""

    ticket: int
    job: Job
    destination: Destination
    priority: Priority
    timeout_s: float
    max_workers: int
    store: StoreSpec | None = None


@dataclass(frozen=True)
class Promote:
    """Raises the priority of a submitted job."""

    ticket: int
    priority: Priority


@dataclass(frozen=True)
class Cancel:
    ticket: int


@dataclass(frozen=True)
class Answer:
    """For a running job that has asked something in its Progress. The first from any of its askers counts."""

    ticket: int
    name: str
    value: bytes


@dataclass(frozen=True)
class CounterUpdate:
    """What was added to the client's counters."""

    increments: dict[str, int]


@dataclass(frozen=True)
class Call:
    """Gets one Reply. Unlike a Submit, it is not sent again after a failure."""

    number: int
    question: Question[object]


Request = StartWorkers | Submit | Promote | Cancel | Answer | CounterUpdate | Call

# To the client.


@dataclass(frozen=True)
class Status:
    """The cluster's state for one client. It comes at least once a second, and so is a heartbeat too."""

    workers: dict[Toolchain, int] = field(default_factory=dict)
    """How many workers could take a job, by toolchain."""

    workers_here: int = 0
    """How many workers share the client's machine."""

    unfit: dict[Toolchain, str] = field(default_factory=dict)
    """The toolchains that no node has, and what differs."""

    trouble: str = ""
    """Why the last worker failed to start, if it did."""

    has_spare_cores: bool = False
    """Whether a graph actor could work without slowing the client's own process and its builds."""


@dataclass(frozen=True)
class Started:
    ticket: int


@dataclass(frozen=True)
class Progress:
    """What a running job has made or asked so far. An asker that joins late gets the earlier parts too."""

    ticket: int
    parts: tuple[bytes, ...]


@dataclass(frozen=True)
class Requeued:
    """The job is back in the queue after a failed try."""

    ticket: int


@dataclass(frozen=True)
class Finished:
    """A job has ended, in success or failure."""

    ticket: int
    outcome: Outcome

    joined: bool = False
    """The build was done for another ticket."""

    archive: object = None
    """From the coordinator, a reference to some archives. The sidecar installs one, and passes on none."""

    position: int = 0
    """The index of this job's archive among those in ``archive``."""

    is_late: bool = False
    """The result is from a build that had ended just before this job was submitted."""

    from_store: bool = False
    stored_s: float = 0.0
    """For a result from the store: what it took when it was built."""


@dataclass(frozen=True)
class NotStored:
    """The store does not have the job's result, so the job goes on to the coordinator."""

    ticket: int


@dataclass(frozen=True)
class StoreTrouble:
    """The store could not be read or written."""

    cause: str


@dataclass(frozen=True)
class NoClusterFound:
    """No cluster was named or found."""

    starts_one: bool
    """On a host with few cores, the notice comes again with True once there is enough work."""


@dataclass(frozen=True)
class AlarmSet:
    """From a sidecar to its client: the cause to report if SIGALRM now ends the sidecar."""

    cause: str


@dataclass(frozen=True)
class Lost:
    """The connection to the cluster has ended. It is a sidecar's last message."""

    cause: str
    is_clusters_fault: bool = True
    """If not, another sidecar may fail in the same way."""


@dataclass(frozen=True)
class Reply:
    """The answer to the Call with the same number."""

    number: int
    answer: object = None
    error: str = ""


JobNotice = Started | Progress | Requeued | Finished | NotStored
Notice = JobNotice | Status | StoreTrouble | NoClusterFound | Reply | Lost
