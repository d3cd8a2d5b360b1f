"""The replicas that a gateway knows of, and the choice among them."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

import aiohttp

from rollout_fleet.api.version import BASE_VERSION
from rollout_fleet.protocol.feed import follow_reports
from rollout_fleet.protocol.replica import Report
from rollout_fleet.protocol.signal import Signal

Discover = Callable[[], Awaitable[Collection[str] | None]]
"""Returns the agents' URLs, or None if it cannot tell."""

_DISCOVERY_SECONDS = 1
_ASSUMED_SLOTS = 256
"""For an agent that does not tell."""


@dataclass(eq=False)
class Member:
    url: str
    report: Report | None = None
    running: int = 0

    @property
    def slots(self) -> int:
        return (self.report and self.report.slots) or _ASSUMED_SLOTS


class Pool:
    def __init__(self, session: aiohttp.ClientSession, token: str) -> None:
        self._session = session
        self._token = token
        self._members: dict[str, tuple[Member, asyncio.Task[None]]] = {}
        self._floor = BASE_VERSION
        self.changes = Signal()

    def reachable(self) -> list[Member]:
        return [member for member, _ in self._members.values() if member.report]

    def in_rotation(self) -> list[Member]:
        """The floor is the highest that any agent knows, so it also holds for one that the operator lost."""
        return [
            member
            for member in self.reachable()
            if member.report and member.report.serving and member.report.serving >= self._floor
        ]

    def choose(self, excluding: Collection[Member] = ()) -> Member | None:
        """The least busy replica, and one that is mid-swap only if all are."""

        def load(member: Member) -> tuple[bool, int, float]:
            return bool(member.report and member.report.swapping), member.running, random.random()

        return min(
            (member for member in self.in_rotation() if member not in excluding), key=load, default=None
        )

    async def run(self, discover: Discover) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                urls = await discover()
                for url in set(urls or ()) - self._members.keys():
                    member = Member(url)
                    self._members[url] = member, tasks.create_task(self._follow(member))
                # An agent that still answers is kept, so that serving outlives a DNS that has gone stale.
                for url, (member, follower) in list(self._members.items()):
                    if urls is not None and url not in urls and member.report is None:
                        follower.cancel()
                        del self._members[url]
                await asyncio.sleep(_DISCOVERY_SECONDS)

    async def _follow(self, member: Member) -> None:
        async for report in follow_reports(self._session, member.url, self._token):
            member.report = report
            if report:
                self._floor = max(self._floor, report.directive.floor)
            self.changes.notify()
