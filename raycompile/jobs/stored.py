"""How a client names the store and what is in it."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from raycompile.jobs.redaction import redact

KINDS = ("kernels", "tuning", "graphs", "probes")


class Name(NamedTuple):
    kind: str

    key: str
    """64 hexadecimal digits."""


@dataclass(frozen=True)
class StoreSpec:
    location: str
    """A URL, or a folder on the head node. Empty for the default folder."""

    may_write: bool
    max_bytes: int

    tag: str = ""
    """torch's cache key tag."""

    def __repr__(self) -> str:
        return f"StoreSpec({redact(self.location)!r}, {self.may_write}, {self.max_bytes}, {self.tag!r})"

    def name(self, kind: str, key: str) -> Name:
        return Name(kind, hashlib.sha256(repr((self.tag, key)).encode()).hexdigest())

    @property
    def is_url(self) -> bool:
        return "://" in self.location
