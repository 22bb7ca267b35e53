"""Answers a client from the store: its questions, and the jobs that need no build."""

import contextlib
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from raycompile.cluster.sidecar.store_access import StoreAccess
from raycompile.jobs import archive
from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.protocol import Call, Finished, Notice, NotStored, Reply, Submit
from raycompile.jobs.questions import CountMissing, Fetch, Prefetch, Put, StoreInfo
from raycompile.jobs.store_spec import Name, StoreSpec


class StoreAnswers:
    def __init__(
        self,
        store: StoreAccess,
        notify: Callable[[list[Notice]], None],
        need_the_cluster: Callable[[], None],
        is_private: Future[bool],
    ) -> None:
        self._store, self._notify = store, notify
        self._need_the_cluster, self._is_private = need_the_cluster, is_private
        self._readers = ThreadPoolExecutor(8)

    def install_stored(self, submits: Sequence[Submit]) -> set[int]:
        """Returns the tickets of those that the store had."""
        served: set[int] = set()
        for spec in {submit.store for submit in submits if submit.store is not None}:
            wanted = [submit for submit in submits if submit.store == spec]
            values = self._store.get(spec, [submit.job.name_in(spec) for submit in wanted])
            hits = {
                submit.ticket: archive.cost(value)
                for submit, value in zip(wanted, values, strict=True)
                if value is not None and _installed(submit, value)
            }
            built = Outcome(Verdict.BUILT, socket.gethostname())
            self._notify([Finished(it, built, from_store=True, stored_s=hits[it]) for it in hits])
            self._notify([NotStored(submit.ticket) for submit in wanted if submit.ticket not in hits])
            served |= hits.keys()
        return served

    def serve(self, call: Call) -> bool:
        """Answer the call if it is a question for the store. Returns whether it was."""
        match call.question:
            case Put(spec, name, value, may_replace):
                self._store.put(spec, name, value, may_replace)
                self._notify([Reply(call.number)])
            case Fetch(spec, name):
                self._readers.submit(self._fetch, call.number, spec, name)
            case CountMissing(spec, names):
                self._readers.submit(self._count_missing, call.number, spec, names)
            case Prefetch(spec, names):
                reading = self._readers.submit(self._prefetch, spec, names)
                reading.add_done_callback(lambda _: self._notify([Reply(call.number)]))
            case StoreInfo(spec, with_a_write):
                self._readers.submit(
                    lambda: self._notify([Reply(call.number, self._store.info(spec, with_a_write))])
                )
            case _:
                return False
        return True

    def _fetch(self, number: int, spec: StoreSpec, name: Name) -> None:
        (value,) = self._store.get(spec, [name])
        is_known = value is not None or self._store.is_readable(spec)
        self._notify([Reply(number, value, error="" if is_known else "the store cannot be read")])

    def _count_missing(self, number: int, spec: StoreSpec, names: tuple[Name, ...]) -> None:
        try:
            self._store.wants_the_head.set()
            reply = Reply(number, self._store.count_missing(spec, names, self._is_private.result()))
        except Exception as error:  # A store can fail in any way.
            reply = Reply(number, error=str(error) or repr(error))
        self._notify([reply])

    def _prefetch(self, spec: StoreSpec, names: tuple[Name, ...]) -> None:
        if not self._store.prefetch(spec, names):
            self._need_the_cluster()  # Timings are missing, and ranks agree on them through the coordinator.


def _installed(submit: Submit, files: bytes) -> bool:
    with contextlib.suppress(OSError, archive.ArchiveError):
        archive.install(files, submit.destination)
        return True
    return False
