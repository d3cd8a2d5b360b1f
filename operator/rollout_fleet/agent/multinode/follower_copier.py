"""The leader's loop that gives each follower a copy of what is staged, at the same path in its own pod."""

import asyncio
from collections.abc import Sequence

import aiohttp
import msgspec

from rollout_fleet.agent.replica import Replica
from rollout_fleet.protocol import http
from rollout_fleet.protocol.replica import Failure, WeightUpdate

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
        self._state = replica.state
        self._session = session
        self._followers = followers
        self._headers = http.bearer(token)

    async def run(self) -> None:
        if not self._followers:
            await asyncio.Future()
        while True:
            await self._replica.changes.until(self._state.next_to_share)
            if update := self._state.next_to_share():
                await self._share(update)
                self._replica.changed()

    async def _share(self, update: WeightUpdate) -> None:
        state = self._state
        # A new engine gets a new set, so what is added late counts for nothing.
        shared, digest = state.shared, state.staged[update.id].digest
        keep = frozenset(staged.digest for staged in state.staged.values())
        shared &= keep
        in_place = bool(state.layout and state.layout.in_place)
        body = msgspec.json.encode(
            StageRequest(msgspec.structs.replace(update, digest=digest), in_place, keep)
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                for url in self._followers:
                    tasks.create_task(self._ask(url, body, update.timeout))
        except* _Unshared as errors:
            if shared is state.shared:
                state.staged.pop(update.id, None)
                state.failures[update.id] = Failure("StagingFailed", str(errors.exceptions[0]), local=True)
        else:
            shared.add(digest)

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
