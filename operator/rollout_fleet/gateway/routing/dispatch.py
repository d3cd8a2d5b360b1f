"""Gives each request its turn at a replica, and holds it in a bounded queue until then."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from rollout_fleet.gateway.routing.policy import Router
from rollout_fleet.gateway.routing.pool import Endpoint, Pool
from rollout_fleet.gateway.routing.waiting import Call, Line, Ticket, WaitingLines
from rollout_fleet.protocol import http
from rollout_fleet.protocol.version_constraint import ANY_VERSION, VersionConstraint

MAX_QUEUED = 16_384
_MAX_QUEUED_BYTES = 512 * 2**20
WAIT_SECONDS = 30
"""How long a request waits for any replica to come into rotation."""
_VERSION_WAIT_SECONDS = 600
"""How long it waits for one that has its version. For a free slot it waits as long as its caller does."""


class NoTurn(Exception):
    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind


class Dispatcher:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._router = Router()
        self._lines = WaitingLines()
        pool.on_change = self._call_up

    @property
    def running(self) -> int:
        return sum(endpoint.running for endpoint in self._pool.reachable())

    @property
    def queued(self) -> int:
        return sum(ticket.slots for ticket in self._lines)

    @asynccontextmanager
    async def turn(self, ticket: Ticket) -> AsyncIterator[Endpoint]:
        is_next = not self._lines or ticket.is_urgent or not self._lines.line_for(ticket.demand)
        endpoint = (self._seat(ticket) if is_next else None) or await self._wait(ticket)
        ticket.had_a_turn = True
        try:
            yield endpoint
        finally:
            self._update(endpoint, ticket)

    def _seat(self, ticket: Ticket) -> Endpoint | None:
        able = [endpoint for endpoint in self._able(ticket.demand) if not endpoint.is_shunned]
        # A lookup takes no slot, so it need not wait for one.
        endpoint = (
            self._router.choose(able, ticket.session) if ticket.slots else min(able, key=_load, default=None)
        )
        if endpoint:
            ticket.found_a_slot = endpoint.has_free_slot
            endpoint.running += ticket.slots
        return endpoint

    def _update(self, endpoint: Endpoint, ticket: Ticket) -> None:
        endpoint.running -= ticket.slots
        self._call_up()

    def _call_up(self) -> None:
        """Seats the waiting requests in order, until the first of every line finds no room."""
        if not self._lines:
            return
        self._follow_versions()
        lines = self._lines.servable()
        while lines:
            line = min(lines, key=lambda each: each.first.rank)
            if endpoint := self._seat(ticket := line.first):
                line.calls[ticket].set_result(endpoint)
                self._lines.leave(ticket)
            if not (endpoint and line.calls):
                lines.remove(line)

    def _follow_versions(self) -> None:
        """Forms the lines anew if the versions in rotation have changed."""
        if (served := self._pool.versions()) != self._lines.served:
            for ticket, called in self._lines.reset(served):
                if gone := self._version_gone(ticket.demand):
                    called.set_exception(gone)
                else:
                    self._lines.join(ticket, called)

    def _is_full_for(self, ticket: Ticket) -> bool:
        """Requests for versions yet to come get half of the queue, so that they cannot shut out the rest."""

        def overflows(lines: Collection[Line], share: float) -> bool:
            count, nbytes = sum(len(each.calls) for each in lines), sum(each.nbytes for each in lines)
            return count >= share * MAX_QUEUED or nbytes + ticket.nbytes > share * _MAX_QUEUED_BYTES

        is_early = self._lines.served and not self._lines.suiting(ticket.demand)
        early = self._lines.line_for(ticket.demand) if is_early else None
        return overflows(self._lines.all(), 1) or bool(early and overflows([early], 0.5))

    async def _wait(self, ticket: Ticket) -> Endpoint:
        self._follow_versions()
        if gone := self._version_gone(ticket.demand):
            raise gone
        if not ticket.had_a_turn and self._is_full_for(ticket):
            raise NoTurn(429, "QueueFull", "Too many requests are already waiting at this gateway.")
        called: Call = asyncio.get_running_loop().create_future()
        self._lines.join(ticket, called)
        try:
            self._call_up()
            await self._until_called(called, ticket)
        except BaseException:
            self._lines.leave(ticket)
            if called.done() and not called.exception():
                self._update(called.result(), ticket)
            raise
        return called.result()

    async def _until_called(self, called: Call, ticket: Ticket) -> None:
        demand, unserved = ticket.demand, 0.0
        while not called.done() and not (await asyncio.wait([called], timeout=WAIT_SECONDS))[0]:
            unserved = 0 if self._able(demand) else unserved + WAIT_SECONDS
            # An answer that has begun is worth the wait for a replica that is catching up.
            if not (
                self._pool.reachable()
                if ticket.had_a_turn and demand != ANY_VERSION
                else self._pool.in_rotation()
            ):
                raise NoTurn(
                    503, http.UNAVAILABLE, "No replica can take the request. See `rollout-fleet status`."
                )
            if unserved >= _VERSION_WAIT_SECONDS:
                raise NoTurn(503, http.UNAVAILABLE, f"No replica came to serve version {demand.lowest}.")

    def _able(self, demand: VersionConstraint) -> list[Endpoint]:
        endpoints = self._pool.in_rotation()
        return (
            endpoints
            if demand == ANY_VERSION
            else [each for each in endpoints if demand.allows(each.version)]
        )

    def _version_gone(self, demand: VersionConstraint) -> NoTurn | None:
        lowest = min(self._lines.served, default=None)
        if lowest is None or not demand.is_passed_by(lowest):
            return None
        message = f"Version {demand.lowest} is not served. The fleet is at {lowest} or later."
        return NoTurn(http.VERSION_GONE, "VersionGone", message)


def _load(endpoint: Endpoint) -> float:
    return endpoint.load
