"""The coordinator's answers to questions about tuning."""

import asyncio
import contextlib

from raycompile.cluster.coordinator.tuning_fleet import TuningFleet
from raycompile.cluster.scheduling.claims import Claims
from raycompile.jobs.questions import (
    LONGEST_CLAIM_S,
    Claim,
    Measure,
    Publish,
    Question,
    Reclaim,
    RequestTuner,
)
from raycompile.system.clock import AwakeClock

_RECHECK_S = 1.0


class TuningService:
    """Routes claims to Claims, and requests for timings to the TuningFleet."""

    def __init__(self, clock: AwakeClock) -> None:
        self.tuners = TuningFleet(clock)
        self._clock = clock
        self._claims = Claims()
        self._clients: set[str] = set()
        self._published: dict[str, asyncio.Event] = {}

    def heard_from(self, client: str) -> None:
        self._clients.add(client)
        self._claims.heard_from(client, self._clock.now())

    async def drop_client(self, client: str) -> None:
        self._clients.discard(client)
        self._claims.drop_client(client)
        await self.tuners.reclaim(client)

    async def answer(self, client: str, pool: str, node: str, question: Question[object]) -> object:
        match question:
            case Claim(key):
                return await self._claim(client, key)
            case Publish(key, value):
                if published := self._published.pop(key, None):
                    published.set()
                return self._claims.publish(key, client, value, self._clock.now())
            case RequestTuner():
                handle = await self.tuners.assign(client, pool, node, question)
                if client not in self._clients:  # The client left meanwhile: release the actor.
                    await self.tuners.reclaim(client)
                return handle
            case Measure(tuner, job, timeout_s):
                return await self.tuners.measure(client, tuner, job, timeout_s)
            case Reclaim():
                await self.tuners.reclaim(client)
        return None

    async def _claim(self, client: str, key: str) -> str | None:
        """Wait for the decision's result, or return None when this client is to make the decision.

        After LONGEST_CLAIM_S it decides alongside the owner, and the first result published stands.
        """
        deadline = self._clock.now() + LONGEST_CLAIM_S
        while client in self._clients and (now := self._clock.now()) < deadline:
            if (value := self._claims.result(key, now)) is not None:
                return value
            if self._claims.claim(key, client, now):
                break
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._published.setdefault(key, asyncio.Event()).wait(), _RECHECK_S)
        return None
