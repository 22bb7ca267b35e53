"""Results on their way into the store. A client that just missed one there need not have it built again."""

from collections import OrderedDict, defaultdict
from dataclasses import replace

from raycompile.jobs.protocol import Finished, Submit

_KEEP_S = 10.0

_Name = tuple[str, str, str]


class RecentResults:
    """Keeps finished builds for a few seconds, to answer a Submit that comes just too late to join."""

    def __init__(self) -> None:
        self._submitted: defaultdict[str, dict[int, _Name]] = defaultdict(dict)
        self._results: OrderedDict[_Name, tuple[float, Finished]] = OrderedDict()

    def on_submit(self, client: str, request: Submit, now: float) -> Finished | None:
        if request.store is None:
            return None
        if (name := (request.store.location, request.store.tag, request.job.key)) in self._results:
            # Keep the result longer: more late requests may be queued behind this one.
            self._results[name] = (now + _KEEP_S, finished := self._results.pop(name)[1])
            return replace(finished, ticket=request.ticket, joined=True, is_late=True)
        self._submitted[client][request.ticket] = name
        return None

    def on_finished(self, client: str, finished: Finished, now: float) -> None:
        name = self._submitted[client].pop(finished.ticket, None)
        if name is not None and finished.archive is not None:
            self._results.setdefault(name, (now + _KEEP_S, finished))

    def on_cancel(self, client: str, ticket: int) -> None:
        self._submitted[client].pop(ticket, None)

    def drop_client(self, client: str) -> None:
        self._submitted.pop(client, None)

    def expire(self, now: float) -> None:
        while self._results and next(iter(self._results.values()))[0] < now:
            self._results.popitem(last=False)
