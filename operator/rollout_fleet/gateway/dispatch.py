"""Gives each request its turn at a replica, and holds it in a bounded queue until then."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rollout_fleet.gateway.pool import Member, Pool
from rollout_fleet.gateway.routing import Router
from rollout_fleet.protocol import http
from rollout_fleet.protocol.demand import ANY_VERSION, Demand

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


@dataclass(eq=False)
class Ticket:
    demand: Demand = ANY_VERSION
    session: int | None = None
    slots: int = 1
    """How many sequences it makes the engine decode."""
    nbytes: int = 0
    arrival: int = field(default_factory=itertools.count().__next__)
    had_a_turn: bool = False
    """If so it goes to the front, and is never refused for a full queue."""
    found_a_slot: bool = False
    """Whether the replica of its present turn seemed to have one free."""


class Dispatcher:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._router = Router()
        self._lines: dict[Demand, OrderedDict[Ticket, asyncio.Future[Member]]] = {}
        self._queued = 0
        self._queued_bytes = 0
        pool.on_change = self._call_up

    @property
    def running(self) -> int:
        return sum(member.running for member in self._pool.reachable())

    @property
    def queued(self) -> int:
        return sum(ticket.slots for line in self._lines.values() for ticket in line)

    @asynccontextmanager
    async def turn(self, ticket: Ticket) -> AsyncIterator[Member]:
        is_next = ticket.demand not in self._lines or ticket.had_a_turn or not ticket.slots
        member = (self._seat(ticket) if is_next else None) or await self._wait(ticket)
        ticket.had_a_turn = True
        try:
            yield member
        finally:
            self._release(member, ticket)

    def _seat(self, ticket: Ticket) -> Member | None:
        able = [member for member in self._able(ticket.demand) if not member.is_shunned]
        # A lookup takes no slot, so it need not wait for one.
        member = (
            self._router.choose(able, ticket.session) if ticket.slots else min(able, key=_load, default=None)
        )
        if member:
            ticket.found_a_slot = member.has_free_slot
            member.running += ticket.slots
        return member

    def _release(self, member: Member, ticket: Ticket) -> None:
        member.running -= ticket.slots
        self._call_up()

    def _call_up(self) -> None:
        """Each demand has a line of its own, so that one which no replica can meet holds up no other."""
        stuck: set[Demand] = set()
        while heads := [
            next(iter(line.items())) for demand, line in self._lines.items() if demand not in stuck
        ]:
            ticket, called = min(heads, key=lambda head: (not head[0].had_a_turn, head[0].arrival))
            if not called.done():
                try:
                    self._check_version(ticket.demand)
                except NoTurn as error:
                    called.set_exception(error)
                else:
                    if not (member := self._seat(ticket)):
                        stuck.add(ticket.demand)
                        continue
                    called.set_result(member)
            self._leave(ticket)

    async def _wait(self, ticket: Ticket) -> Member:
        self._check_version(ticket.demand)
        is_full = self._queued >= MAX_QUEUED or self._queued_bytes + ticket.nbytes > _MAX_QUEUED_BYTES
        if is_full and not ticket.had_a_turn:
            raise NoTurn(429, "QueueFull", f"{self._queued} requests are already waiting at this gateway.")
        called: asyncio.Future[Member] = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(ticket.demand, OrderedDict())
        line[ticket] = called
        line.move_to_end(ticket, last=not ticket.had_a_turn and ticket.slots > 0)
        self._queued, self._queued_bytes = self._queued + 1, self._queued_bytes + ticket.nbytes
        try:
            self._call_up()
            await self._until_called(called, ticket)
        except BaseException:
            self._leave(ticket)
            if called.done() and not called.exception():
                self._release(called.result(), ticket)
            raise
        return called.result()

    async def _until_called(self, called: "asyncio.Future[Member]", ticket: Ticket) -> None:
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

    def _leave(self, ticket: Ticket) -> None:
        line = self._lines.get(ticket.demand)
        if line is not None and line.pop(ticket, None) is not None:
            self._queued, self._queued_bytes = self._queued - 1, self._queued_bytes - ticket.nbytes
            if not line:
                del self._lines[ticket.demand]

    def _able(self, demand: Demand) -> list[Member]:
        members = self._pool.in_rotation()
        return members if demand == ANY_VERSION else [each for each in members if demand.allows(each.version)]

    def _check_version(self, demand: Demand) -> None:
        members = self._pool.in_rotation() if demand.exact else ()
        if members and demand.is_passed_by(lowest := min(member.version for member in members)):
            message = f"Version {demand.lowest} is not served. The fleet is at {lowest} or later."
            raise NoTurn(http.VERSION_GONE, "VersionGone", message)


def _load(member: Member) -> float:
    return member.load
