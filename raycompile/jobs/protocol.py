"""Every message between a client, its sidecar and the coordinator."""

import enum
from dataclasses import dataclass, field

from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job, Outcome
from raycompile.jobs.toolchain import Toolchain


class Priority(enum.IntEnum):
    AWAITED = 0
    NEEDED = 1
    SPECULATIVE = 2


# From the client. A ticket is the client's own number for one request.


@dataclass(frozen=True)
class Hello:
    """The first message to a sidecar."""

    address: str | None

    own_cluster: str | None
    """The address of the cluster that the client's process is part of."""

    runtime_env: str
    """JSON: the parts of that process's ``runtime_env`` which decide what is installed."""


@dataclass(frozen=True)
class Warm:
    """Jobs are coming: have workers ready for a while."""

    toolchain: Toolchain
    max_workers: int


@dataclass(frozen=True)
class Ask:
    ticket: int
    job: Job
    destination: Destination
    priority: Priority
    timeout_s: float
    max_workers: int


@dataclass(frozen=True)
class Promote:
    ticket: int
    priority: Priority


@dataclass(frozen=True)
class Cancel:
    ticket: int


Request = Warm | Ask | Promote | Cancel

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
    """From the coordinator, a reference to the files. The sidecar installs them and passes on none."""


@dataclass(frozen=True)
class Lost:
    """A sidecar's last message."""

    cause: str


Notice = Status | Started | Requeued | Finished | Lost
