"""The requests that wait at a gateway, in lines by the versions that could serve them."""

import asyncio
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import count

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.gateway.routing.pool import Endpoint
from rollout_fleet.protocol.version_constraint import ANY_VERSION, VersionConstraint

Versions = frozenset[WeightVersion]
Call = asyncio.Future[Endpoint]
"""Gives a waiting request its replica."""


@dataclass(eq=False)
class Ticket:
    """What the dispatcher knows of one request, over all of its turns at replicas."""

    demand: VersionConstraint = ANY_VERSION
    session: int | None = None
    slots: int = 1
    """How many sequences it makes the engine decode."""
    nbytes: int = 0
    arrival: int = field(default_factory=count().__next__)
    had_a_turn: bool = False
    """If so it goes to the front, and is never refused for a full queue."""
    found_a_slot: bool = False
    """Whether the replica of its present turn seemed to have one free."""

    @property
    def is_urgent(self) -> bool:
        """A lookup takes no slot, so it does not wait behind requests that need one."""
        return self.had_a_turn or not self.slots

    @property
    def rank(self) -> tuple[bool, int]:
        return not self.is_urgent, self.arrival


class Line:
    """The waiting requests that the same versions suit, in the order in which they are called."""

    def __init__(self) -> None:
        self.calls: OrderedDict[Ticket, Call] = OrderedDict()
        self.nbytes = 0

    @property
    def first(self) -> Ticket:
        return next(iter(self.calls))


class WaitingLines:
    """Requests share a line if the same served versions suit them, so no line holds up another.

    A fleet serves few versions at a time. So there are few lines, however many versions the requests name.
    """

    def __init__(self) -> None:
        self.served: Versions = frozenset()
        self._lines: dict[Versions, Line] = {}

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for line in self._lines.values() for ticket in line.calls)

    def __bool__(self) -> bool:
        return bool(self._lines)

    def all(self) -> Collection[Line]:
        return self._lines.values()

    def servable(self) -> list[Line]:
        return [line for versions, line in self._lines.items() if versions]

    def line_for(self, demand: VersionConstraint) -> Line | None:
        return self._lines.get(self.suiting(demand))

    def suiting(self, demand: VersionConstraint) -> Versions:
        return frozenset(filter(demand.allows, self.served))

    def join(self, ticket: Ticket, call: Call) -> None:
        line = self._lines.setdefault(self.suiting(ticket.demand), Line())
        line.calls[ticket] = call
        line.calls.move_to_end(ticket, last=not ticket.is_urgent)
        line.nbytes += ticket.nbytes

    def leave(self, ticket: Ticket) -> None:
        """The ticket need not be in a line."""
        line = self._lines.get(versions := self.suiting(ticket.demand))
        if line and line.calls.pop(ticket, None) is not None:
            line.nbytes -= ticket.nbytes
            if not line.calls:
                del self._lines[versions]

    def reset(self, served: Versions) -> list[tuple[Ticket, Call]]:
        """Empties the lines for a new set of versions. Returns the requests that waited, in order."""
        waiting = [each for line in self._lines.values() for each in line.calls.items()]
        self.served, self._lines = served, {}
        return sorted(waiting, key=lambda each: each[0].rank)
