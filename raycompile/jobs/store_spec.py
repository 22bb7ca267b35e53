"""How a client names the store and what is in it."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

from raycompile.system.redaction import redact

EntryKind = Literal["kernels", "tuning", "graphs", "probes", "notes"]
KINDS: tuple[EntryKind, ...] = get_args(EntryKind)

NO_CAP = 2**63
"""The size cap of a store that is never pruned."""


class Name(NamedTuple):
    """The name of one entry in the store."""

    kind: str

    key: str
    """64 hexadecimal digits."""


@dataclass(frozen=True)
class StoreSpec:
    """Which store to use, and how."""

    location: str
    """A URL, or a folder on the head node. Empty for the default folder."""

    may_write: bool

    max_bytes: int | None
    """The cap that this client asks for. None leaves it to the store."""

    tag: str = ""
    """torch's cache key tag."""
    job: str = field(default="", compare=False)
    """torch's id for the job. The store keeps a list of the entries that each job has used."""

    def __repr__(self) -> str:
        return f"StoreSpec({redact(self.location)!r}, {self.may_write}, {self.max_bytes}, {self.tag!r})"

    def name(self, kind: EntryKind, key: str) -> Name:
        return Name(kind, hashlib.sha256(repr((self.tag, key)).encode()).hexdigest())

    @property
    def is_url(self) -> bool:
        return "://" in self.location

    def without_secrets(self) -> "StoreSpec":
        """A copy that tells this store from others, and that cannot open one whose URL has a password."""
        return replace(self, location=redact(self.location))
