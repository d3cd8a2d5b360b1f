"""The replicas that a gateway knows of, and how busy each one is."""

import asyncio
import logging
import time
import zlib
from collections.abc import Awaitable, Callable, Collection

import aiohttp

from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.protocol.feed import follow_reports
from rollout_fleet.protocol.http import backlog_for
from rollout_fleet.protocol.replica import Directive, Report
from rollout_fleet.protocol.signal import Signal

log = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[Collection[str] | None]]
"""Returns the agents' URLs, or None if it cannot tell."""

HEAR_SECONDS = 3
"""How long news of a replica is waited for. A new gateway has none, and another may hear it sooner."""

_DISCOVERY_SECONDS = 1
_ASSUMED_SLOTS = 256
"""For an agent that does not tell."""
_FULL_SECONDS = 0.1
_SHUN_SECONDS = 2


class Member:
    """`running` counts only this gateway's requests. Of the others' it learns when the agent is full."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.key = zlib.crc32(url.encode())
        self.running = 0
        self.has_reported = False
        self._full_until = 0.0
        self.follow(None)

    def follow(self, report: Report | None) -> None:
        self.report = report
        self.has_reported |= report is not None
        self.slots = (report.slots if report else 0) or _ASSUMED_SLOTS
        self.version = (report.serving if report else None) or BASE_VERSION
        self.is_swapping = bool(report and report.swapping)
        self._shunned_until = 0.0

    @property
    def load(self) -> float:
        return self.running / self.slots

    @property
    def has_free_slot(self) -> bool:
        return self.running < self.slots and not _is_ahead(self._full_until)

    @property
    def has_room(self) -> bool:
        return self.running < self.slots + backlog_for(self.slots)

    @property
    def is_shunned(self) -> bool:
        return _is_ahead(self._shunned_until)

    def found_full(self) -> None:
        self._full_until = time.monotonic() + _FULL_SECONDS

    def freed_a_slot(self) -> None:
        self._full_until = 0.0

    def failed(self, seen: Report | None) -> None:
        """It gets no request for a moment, or until it has reported anything newer than `seen`."""
        if self.report is seen:
            self._shunned_until = time.monotonic() + _SHUN_SECONDS


def _log_rotation(url: str, before: Report | None, now: Report | None) -> None:
    was_in, is_in = (bool(report and report.in_rotation) for report in (before, now))
    if was_in != is_in and (report := now if is_in else before):
        change = "is in rotation" if is_in else "left rotation" if now else "stopped answering"
        log.info(
            "The replica at %s %s", url, change, extra={"replica": report.name, "version": report.serving}
        )


def _is_ahead(moment: float) -> bool:
    return moment > 0 and moment > time.monotonic()


class Pool:
    def __init__(self, session: aiohttp.ClientSession, token: str) -> None:
        self._session = session
        self._token = token
        self._members: dict[str, tuple[Member, asyncio.Task[None]]] = {}
        self._in_rotation: list[Member] | None = None
        self._versions: frozenset[WeightVersion] | None = None
        self._floor = BASE_VERSION
        self.epoch = 0
        """The latest that any replica knows of."""
        self.directive = Directive()
        """The one with the latest target that any replica has reported."""
        self.changes = Signal()
        self.on_change: Callable[[], None] = lambda: None

    def known(self) -> list[Member]:
        """Every pod that discovery lists, with those that do not answer and the followers of a replica."""
        return [member for member, _ in self._members.values()]

    def reachable(self) -> list[Member]:
        return [member for member, _ in self._members.values() if member.report]

    def in_rotation(self) -> list[Member]:
        """The floor is the highest that any agent knows, so it also holds for one that the operator lost."""
        if self._in_rotation is None:
            serving = (member for member in self.reachable() if member.report and member.report.serving)
            self._in_rotation = [member for member in serving if member.version >= self._floor]
        return self._in_rotation

    def versions(self) -> frozenset[WeightVersion]:
        """The versions that the replicas in rotation serve."""
        if self._versions is None:
            self._versions = frozenset(member.version for member in self.in_rotation())
        return self._versions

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
                self.on_change()  # a replica that was shunned may be due another try
                await asyncio.sleep(_DISCOVERY_SECONDS)

    async def _follow(self, member: Member) -> None:
        async for report in follow_reports(self._session, member.url, self._token):
            _log_rotation(member.url, member.report, report)
            member.follow(report)
            self._in_rotation = self._versions = None
            if report:
                self.epoch = max(self.epoch, member.version.epoch, report.directive.target.version.epoch)
                self._floor = max(self._floor, report.directive.floor)
                if report.directive.target.version >= self.directive.target.version:
                    self.directive = report.directive
            self.changes.notify()
            self.on_change()
