"""The jobs that a client has yet to see through, and which of them the cluster has been sent."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from raycompile.client import fallback
from raycompile.client.connection import ClusterConnection
from raycompile.client.ticket import Build, Ticket, ticket_name
from raycompile.jobs import protocol

MAX_SENT = 4096
"""The most jobs that one process has on the cluster at once. The rest wait in the client."""


class OpenTickets:
    """Used from the client's thread."""

    def __init__(self, cluster: ClusterConnection) -> None:
        self._cluster = cluster
        self._ids = itertools.count()
        self._by_id: dict[int, Ticket] = {}
        self._by_name: dict[tuple[str, str], Ticket] = {}
        self._unsent: dict[Ticket, None] = {}
        self._sent = 0

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._by_id.values())

    def get(self, ticket_id: int) -> Ticket | None:
        return self._by_id.get(ticket_id)

    def of(self, build: Build) -> Ticket | None:
        return self._by_name.get(ticket_name(build.request))

    def add(self, build: Build, now: float) -> Ticket:
        """Builds of the same job for the same destination share a ticket."""
        if (ticket := self.of(build)) is None:
            ticket = Ticket(next(self._ids), build.request, now)
            self._by_id[ticket.id] = self._by_name[ticket.name] = ticket
            ticket.refusal = fallback.size_refusal(build.request.job)
            if ticket.refusal is None:
                self._unsent[ticket] = None
        elif not build.request.is_candidate:
            ticket.request = replace(ticket.request, is_candidate=False)
        ticket.builds.append(build)
        return ticket

    def remove(self, ticket: Ticket) -> None:
        del self._by_id[ticket.id], self._by_name[ticket.name]
        self._unsent.pop(ticket, None)
        if ticket.is_sent:
            self._sent -= 1
            self._cluster.send(protocol.Cancel(ticket.id))

    def send(self) -> None:
        """As many as the limit allows, the most urgent first."""
        if self._unsent:
            self._cluster.open()
        if not self._cluster.is_open or self._sent >= MAX_SENT:
            return
        for ticket in sorted(self._unsent, key=lambda it: it.request.priority)[: MAX_SENT - self._sent]:
            self._cluster.send(ticket.as_submit())
            del self._unsent[ticket]
            ticket.is_sent, ticket.may_be_stored = True, ticket.request.store is not None
            self._sent += 1

    def on_finished(self, ticket: Ticket) -> None:
        ticket.is_sent = False
        self._sent -= 1

    def on_cluster_lost(self) -> int:
        """Returns how many will be sent again."""
        lost, self._sent = [ticket for ticket in self if ticket.is_sent], 0
        for ticket in lost:
            ticket.interruptions += ticket.is_started
            ticket.is_sent, ticket.started_at = False, None
            self._unsent[ticket] = None
            ticket.tell(protocol.Requeued(ticket.id))
        return len(lost)
