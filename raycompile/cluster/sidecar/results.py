"""Fetches the files that the cluster has built for a client, installs them, and stores them."""

import socket
from collections.abc import Callable
from dataclasses import replace

from raycompile.cluster.sidecar.store_access import StoreAccess
from raycompile.jobs import archive
from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.protocol import Finished, Notice, Requeued, Submit

# The limits for each try at fetching a result. The first is short, since the node that holds the result may
# have frozen, and another can build it again. The second is for a result that is slow to arrive, and for a
# graph, which may be large and takes long to compile again.
_FETCH_S = 15.0, 100.0


class Results:
    def __init__(
        self, store: StoreAccess, notify: Callable[[list[Notice]], None], send_again: Callable[[Submit], None]
    ) -> None:
        self._store, self._notify, self._send_again = store, notify, send_again
        self._submits: dict[int, Submit] = {}
        self._refetched: set[int] = set()

    def expect(self, submit: Submit) -> None:
        self._submits[submit.ticket] = submit

    def forget(self, ticket: int) -> None:
        self._submits.pop(ticket, None)

    def install(self, finished: Finished) -> None:
        import ray
        from ray.exceptions import RayError

        if (submit := self._submits.get(finished.ticket)) is None:
            return
        outcome, is_last_try = finished.outcome, submit.ticket in self._refetched
        self._refetched.discard(submit.ticket)
        try:
            timeout_s = _FETCH_S[is_last_try or submit.job.is_graph]
            files = ray.get(finished.archive, timeout=timeout_s)[finished.position]
        except RayError as error:
            if not is_last_try:
                self._refetched.add(submit.ticket)
                self._notify([Requeued(submit.ticket)])
                self._send_again(replace(submit, store=None))  # Or it would get the same reference again.
                return
            detail = f"Its result did not arrive, in two tries ({type(error).__name__})."
            outcome = Outcome(Verdict.LOST, outcome.host, detail=detail)
        else:  # An OSError from Ray means that this process's node has died, so it ends the process.
            try:
                archive.install(files, submit.destination)
                if (
                    submit.store is not None
                    and outcome.may_store
                    and (finished.is_late or not finished.joined)
                ):
                    self._store.put(
                        submit.store,
                        submit.job.name_in(submit.store),
                        archive.with_cost(files, outcome.seconds),
                    )
            except (OSError, archive.ArchiveError) as error:
                detail = f"Cannot install the result: {error}"
                outcome = Outcome(Verdict.UNABLE, socket.gethostname(), detail=detail)
        self.forget(finished.ticket)
        self._notify([replace(finished, outcome=outcome, archive=None)])
