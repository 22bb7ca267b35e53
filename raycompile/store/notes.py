"""The entries of the kind ``notes``, which say what other entries are. Each is a JSON object."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from raycompile.jobs.store_spec import Name
from raycompile.store.store import Store

KIND = "notes"


class GraphNote(NamedTuple):
    """It has the key of the graph's entry."""

    function: str = ""
    namespace: str = ""
    torch: str = ""
    gpu: str = ""

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def job_list(job: str, names: Iterable[Name]) -> tuple[Name, bytes]:
    """A job has many such lists, since each of its processes adds some and none may change another's."""
    value = json.dumps({"job": job, "entries": sorted(names)}).encode()
    return Name(KIND, hashlib.sha256(value).hexdigest()), value


def _all(store: Store) -> Iterator[tuple[Name, dict[str, Any]]]:
    for name, _ in store.entries([KIND]):
        if (value := store.get(name, may_write=False)) is not None:
            yield name, json.loads(value)


def of_graphs(store: Store) -> dict[str, GraphNote]:
    """By the key of the graph's entry."""
    notes = ((name.key, it) for name, it in _all(store) if "function" in it)
    return {key: GraphNote(*(it.get(field, "") for field in GraphNote._fields)) for key, it in notes}


def of_jobs(store: Store) -> dict[str, set[Name]]:
    """By the job's id: the entries that it has used, with their notes and its own lists."""
    found: dict[str, set[Name]] = {}
    for name, note in _all(store):
        if "job" in note:
            found.setdefault(note["job"], set()).update([name], (Name(*it) for it in note["entries"]))
    return found
