"""Makes all replicas look like one engine with many ranks, for a direct transfer."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import aiohttp
import msgspec

from rollout_fleet.gateway.routing.pool import Endpoint, Pool
from rollout_fleet.protocol import direct, http
from rollout_fleet.protocol.direct import BrokenOff
from rollout_fleet.protocol.replica import AgentStatus
from rollout_fleet.runtime import randomness


class Transfers:
    def __init__(self, pool: Pool, session: aiohttp.ClientSession, token: str) -> None:
        self._pool = pool
        self._session = session
        self._headers = http.bearer(token)

    async def started(self) -> dict[Endpoint, AgentStatus]:
        """One that lacks the target is among them, since a transfer is its way back."""
        await self._pool.until(self._started)
        return self._started()

    async def size(self) -> int:
        return sum(agent_status.ranks for agent_status in (await self.started()).values())

    async def join(self, info: Mapping[str, Any], owner: str | None) -> direct.TransferGroup:
        """Joins all started replicas to a trainer, and returns their group.

        `owner` is the trainer's run, or None if it sent the token. Only its own calls find the group later.
        """
        endpoints, offset = await self.started(), info.get("rank_offset", 0)
        if not isinstance(offset, int):
            raise http.BadRequest("rank_offset must be a whole number.")
        ranks = sum(agent_status.ranks for agent_status in endpoints.values())
        if not endpoints or info.get("world_size", offset + ranks) != offset + ranks:
            raise BrokenOff(
                f"The fleet has {ranks} ranks now, so world_size must be {offset + ranks}, "
                f"but it is {info.get('world_size')}."
            )
        name = _tag(owner) + randomness.token_hex(8)
        group, first, bodies = direct.TransferGroup(name, len(endpoints)), 0, {}
        for endpoint, agent_status in endpoints.items():
            own = {**info, "rank_offset": offset + first} if "rank_offset" in info else dict(info)
            bodies[endpoint] = msgspec.json.encode(direct.Join(own, group, first))
            first += agent_status.ranks
        await self._tell(direct.JOIN_PATH, bodies)
        await self._members_of(group)
        return group

    async def present_group(self, owner: str | None) -> direct.TransferGroup:
        """Returns the group of a trainer whose calls do not name one."""
        await self._pool.until(lambda: self._groups_of(owner))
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
        waiting = [
            each
            for each, agent_status in self._started().items()
            if agent_status.group and agent_status.swapping
        ]
        await asyncio.gather(
            *(self._tell(direct.ABANDON_PATH, {each: b""}) for each in waiting), return_exceptions=True
        )

    def _started(self) -> dict[Endpoint, AgentStatus]:
        endpoints = sorted(self._pool.reachable(), key=lambda endpoint: endpoint.url)
        return {
            each: each.agent_status for each in endpoints if each.agent_status and each.agent_status.ranks
        }

    def _groups_of(self, owner: str | None) -> Counter[direct.TransferGroup]:
        return Counter(
            direct.TransferGroup(each.group, each.group_replicas)
            for each in self._started().values()
            if each.group and each.group.startswith(_tag(owner))
        )

    async def _members_of(self, group: direct.TransferGroup) -> list[Endpoint]:
        def endpoints() -> list[Endpoint]:
            return [
                each for each, agent_status in self._started().items() if agent_status.group == group.name
            ]

        if not await self._pool.until(lambda: len(endpoints()) == group.replicas):
            raise BrokenOff(
                f"Only {len(endpoints())} of the {group.replicas} replicas that joined the trainer are left. "
                "Join again."
            )
        return endpoints()

    async def _tell(self, path: str, bodies: Mapping[Endpoint, bytes]) -> bool:
        """After one has failed the others may wait for ever, so they are left."""

        async def tell(endpoint: Endpoint) -> bool:
            call = self._session.post(endpoint.url + path, data=bodies[endpoint], headers=self._headers)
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
                told = [tasks.create_task(tell(endpoint)) for endpoint in bodies]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return all(each.result() for each in told)


def _tag(owner: str | None) -> str:
    """Returns how the names of an owner's groups begin. Agents report the name, so every gateway sees it."""
    return hashlib.blake2b((owner or "").encode(), digest_size=8).hexdigest()
