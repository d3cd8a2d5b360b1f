"""Makes all replicas look like one engine with many ranks, for a direct transfer."""

import asyncio
import hashlib
import secrets
from collections import Counter
from collections.abc import Mapping
from typing import Any

import aiohttp
import msgspec

from rollout_fleet.gateway.pool import HEAR_SECONDS, Member, Pool
from rollout_fleet.protocol import direct, http
from rollout_fleet.protocol.direct import BrokenOff
from rollout_fleet.protocol.replica import Report


class Transfers:
    def __init__(self, pool: Pool, session: aiohttp.ClientSession, token: str) -> None:
        self._pool = pool
        self._session = session
        self._headers = http.bearer(token)

    async def started(self) -> dict[Member, Report]:
        """One that lacks the target is among them, since a transfer is its way back."""
        await self._pool.changes.until(self._started, HEAR_SECONDS)
        return self._started()

    async def size(self) -> int:
        return sum(report.ranks for report in (await self.started()).values())

    async def join(self, info: Mapping[str, Any], owner: str | None) -> direct.Group:
        """Joins all started replicas to a trainer, and returns their group.

        `owner` is the trainer's run, or None if it sent the token. Only its own calls find the group later.
        """
        members, offset = await self.started(), info.get("rank_offset", 0)
        if not isinstance(offset, int):
            raise http.BadRequest("rank_offset must be a whole number.")
        ranks = sum(report.ranks for report in members.values())
        if not members or info.get("world_size", offset + ranks) != offset + ranks:
            raise BrokenOff(
                f"The fleet has {ranks} ranks now, so world_size must be {offset + ranks}, "
                f"but it is {info.get('world_size')}."
            )
        name = _tag(owner) + secrets.token_hex(8)
        group, first, bodies = direct.Group(name, len(members)), 0, {}
        for member, report in members.items():
            own = {**info, "rank_offset": offset + first} if "rank_offset" in info else dict(info)
            bodies[member] = msgspec.json.encode(direct.Join(own, group, first))
            first += report.ranks
        await self._tell(direct.JOIN_PATH, bodies)
        await self._members_of(group)
        return group

    async def present_group(self, owner: str | None) -> direct.Group:
        """Returns the group of a trainer whose calls do not name one."""
        await self._pool.changes.until(lambda: self._groups_of(owner), HEAR_SECONDS)
        if not self._groups_of(owner):
            raise BrokenOff("No replica has joined the trainer. Call /init_weight_transfer_engine again.")
        return self._groups_of(owner).most_common(1)[0][0]

    async def call(self, path: str, call: direct.Call) -> bool:
        """Returns whether every replica is done."""
        return await self._tell(
            path, dict.fromkeys(await self._members_of(call.group), msgspec.json.encode(call))
        )

    async def abandon(self) -> None:
        """Spares the replicas the wait for a call that will never come."""
        waiting = [each for each, report in self._started().items() if report.group and report.swapping]
        await asyncio.gather(
            *(self._tell(direct.ABANDON_PATH, {each: b""}) for each in waiting), return_exceptions=True
        )

    def _started(self) -> dict[Member, Report]:
        members = sorted(self._pool.reachable(), key=lambda member: member.url)
        return {each: each.report for each in members if each.report and each.report.ranks}

    def _groups_of(self, owner: str | None) -> Counter[direct.Group]:
        return Counter(
            direct.Group(each.group, each.group_replicas)
            for each in self._started().values()
            if each.group and each.group.startswith(_tag(owner))
        )

    async def _members_of(self, group: direct.Group) -> list[Member]:
        def members() -> list[Member]:
            return [each for each, report in self._started().items() if report.group == group.name]

        if not await self._pool.changes.until(lambda: len(members()) == group.replicas, HEAR_SECONDS):
            raise BrokenOff(
                f"Only {len(members())} of the {group.replicas} replicas that joined the trainer are left. "
                "Join again."
            )
        return members()

    async def _tell(self, path: str, bodies: Mapping[Member, bytes]) -> bool:
        """After one has failed the others may wait for ever, so they are left."""

        async def tell(member: Member) -> bool:
            call = self._session.post(member.url + path, data=bodies[member], headers=self._headers)
            try:
                async with call as response:
                    answer = await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise BrokenOff(f"A replica was lost: {error}") from error
            if not response.ok:
                raise BrokenOff(http.message_of(answer))
            return msgspec.json.decode(answer, type=direct.Progress).done

        try:
            async with asyncio.TaskGroup() as tasks:
                told = [tasks.create_task(tell(member)) for member in bodies]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return all(each.result() for each in told)


def _tag(owner: str | None) -> str:
    """Returns how the names of an owner's groups begin. Agents report the name, so every gateway sees it."""
    return hashlib.blake2b((owner or "").encode(), digest_size=8).hexdigest()
