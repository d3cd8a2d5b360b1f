"""The leader's loop that gives each follower a copy of what is staged, at the same path in its own pod."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import aiohttp
import msgspec

from rollout_fleet.agent import plan
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.state import StagingChanged, UpdateFailed
from rollout_fleet.protocol import http
from rollout_fleet.protocol.replica import Failure, WeightUpdate
from rollout_fleet.runtime.tasks import task_group

STAGE_PATH = "/fleet/share"
REACH_SECONDS = 20
"""How long a follower's agent may be out of reach, as while it restarts."""


class StageRequest(msgspec.Struct, frozen=True):
    update: WeightUpdate = msgspec.field(name="release")
    in_place: bool
    keep: frozenset[str]
    """The digests that the follower is not to remove."""


class _Unshared(Exception):
    pass


class FollowerCopier:
    def __init__(
        self, replica: Replica, session: aiohttp.ClientSession, followers: Sequence[str], token: str
    ) -> None:
        self._replica = replica
        self._session = session
        self._followers = followers
        self._headers = http.bearer(token)

    async def run(self) -> None:
        if not self._followers:
            await asyncio.Future()
        while True:
            await self._replica.changes.until(self._next_update)
            if update := self._next_update():
                await self._share(update)

    def _next_update(self) -> WeightUpdate | None:
        return plan.next_to_copy_to_followers(self._replica.state)

    async def _share(self, update: WeightUpdate) -> None:
        """Records the outcome only if the engine is still the same, as a new one may have new followers."""
        replica, engine = self._replica, self._replica.engine
        staging, layout = replica.state.staging, replica.state.engine.layout
        digest = staging.staged[update.id].digest
        keep = frozenset(staged.digest for staged in staging.staged.values())
        replica.send(StagingChanged(replace(staging, on_followers=staging.on_followers & keep)))
        in_place = bool(layout and layout.in_place)
        body = msgspec.json.encode(
            StageRequest(msgspec.structs.replace(update, digest=digest), in_place, keep)
        )
        try:
            async with task_group() as tasks:
                for url in self._followers:
                    tasks.create_task(self._ask(url, body, update.timeout))
        except _Unshared as error:
            if replica.engine is engine:
                replica.send(StagingChanged(replica.state.staging.without({update.id})))
                replica.send(UpdateFailed(update.id, Failure("StagingFailed", str(error), local=True)))
        else:
            if replica.engine is engine:
                staging = replica.state.staging
                replica.send(StagingChanged(replace(staging, on_followers=staging.on_followers | {digest})))

    async def _ask(self, url: str, body: bytes, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        give_up = loop.time() + REACH_SECONDS
        while True:
            call = self._session.post(url + STAGE_PATH, data=body, headers=self._headers)
            try:
                async with asyncio.timeout(timeout), call as response:
                    if response.ok:
                        return
                    raise _Unshared(
                        f"The follower {url} has no copy: {http.message_of(await response.read())}"
                    )
            except (aiohttp.ClientError, TimeoutError) as error:
                if loop.time() > give_up:
                    raise _Unshared(f"The follower {url} did not answer: {error!r}") from error
            await asyncio.sleep(REACH_SECONDS / 40)
