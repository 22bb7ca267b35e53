"""What a client can ask of the coordinator or the store, each with the type of its answer."""

from dataclasses import dataclass
from typing import Generic, TypedDict, TypeVar

from raycompile.jobs.job import Job, Outcome
from raycompile.jobs.store_spec import Name, StoreSpec
from raycompile.jobs.toolchain import Toolchain
from raycompile.jobs.trial import Gpu

LONGEST_CLAIM_S = 600.0
"""How long a Claim waits for another client's decision, however busy that client seems."""


_Answer_co = TypeVar("_Answer_co", covariant=True)


class Question(Generic[_Answer_co]):
    """A request, generic in the type of its answer. It is sent in a ``Call``, and gets a ``Reply``."""


# For the commands. ``raycompile status --json`` prints these dictionaries as they are.


class NodeRow(TypedDict):
    host: str
    address: str
    cpus: int
    gpus: int
    tuning_gpus: int


class ActorRow(TypedDict):
    name: str
    host: str
    state: str


class ClientRow(TypedDict):
    name: str
    open_jobs: int
    counts: dict[str, int]


class ClusterDescription(TypedDict):
    address: str
    ray: str
    is_private: bool
    nodes: list[NodeRow]
    actors: list[ActorRow]
    queue: dict[str, int]
    clients: list[ClientRow]


@dataclass(frozen=True)
class DescribeCluster(Question[ClusterDescription]):
    """Asks for the cluster's nodes, actors, queue and clients."""


@dataclass(frozen=True)
class NodeCheck:
    """How one node did with one job."""

    node: str
    key: str
    outcome: Outcome
    files: bytes


@dataclass(frozen=True)
class CheckNodes(Question[list[NodeCheck]]):
    """Has every node with CPUs build each job."""

    jobs: tuple[Job, ...]
    timeout_s: float


# For tuning.


@dataclass(frozen=True)
class Claim(Question[str | None]):
    """Answered with a tuning decision's result, or with None once the decision is the asker's to make."""

    key: str


@dataclass(frozen=True)
class Publish(Question[str | None]):
    """Answered with the result that all ranks use, which is the first. A value of None gives up the claim."""

    key: str
    value: str | None


@dataclass(frozen=True)
class TunerHandle:
    """Names the tuning actor that times all the candidates of one decision."""

    tuner: str

    is_borrowed: bool
    """The actor uses the asker's own GPU."""


@dataclass(frozen=True)
class RequestTuner(Question[TunerHandle | None]):
    """Answered with None if no actor can time on this model of GPU."""

    toolchain: Toolchain
    gpu: Gpu

    may_use_gpu: bool
    """If so, the asker's GPU is lent until Reclaim. If not, this only says that decisions are coming."""


@dataclass(frozen=True)
class Measure(Question[Outcome]):
    """Has a tuning actor time one candidate."""

    tuner: str
    job: Job
    timeout_s: float


@dataclass(frozen=True)
class Reclaim(Question[None]):
    """Ends the loan of the asker's GPU. Answered once its memory is back."""


# For the store.


@dataclass(frozen=True)
class Fetch(Question[bytes | None]):
    """Reads one entry from the store. Answered with None on a miss."""

    store: StoreSpec
    name: Name


@dataclass(frozen=True)
class Prefetch(Question[None]):
    """Reads several entries at once, so that a later Fetch of each is fast."""

    store: StoreSpec
    names: tuple[Name, ...]


@dataclass(frozen=True)
class CountMissing(Question[int]):
    """Asks how many of these entries cannot be read."""

    store: StoreSpec
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Put(Question[None]):
    """Writes one entry to the store, in the background."""

    store: StoreSpec
    name: Name
    value: bytes
    replace: bool


class StoreDescription(TypedDict, total=False):
    """Has either ``error``, or all the other fields."""

    location: str

    cap: str
    """The size cap, in words."""

    kinds: dict[str, dict[str, int]]
    """The number of ``entries`` and ``bytes`` of each kind. Empty if the store may not be listed."""

    error: str


@dataclass(frozen=True)
class StoreInfo(Question[StoreDescription]):
    """Asks where the store is and how much it holds."""

    store: StoreSpec

    with_a_write: bool
    """Also check that the store can be written."""


StoreQuestion = Fetch | Prefetch | CountMissing | Put | StoreInfo
"""The sidecar answers these itself."""
