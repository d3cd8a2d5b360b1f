"""Asks the bridge for what only Kubernetes can do, and whether a run's key still holds."""

import asyncio
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec
from aiohttp import web

from rollout_fleet.protocol import bridge, http, keys
from rollout_fleet.runtime.http.server import presented_key
from rollout_fleet.runtime.recent import Recent

_CONNECTION_TRIES = 30
_RECHECK_SECONDS = 5
"""How long a run key that the bridge has confirmed may generate before the bridge is asked again."""
_RECHECK_TIMEOUT_SECONDS = 1
_NO_BRIDGE = 501
_UNLISTED = "This call needs the bridge. Add the fleet's name to bridge.fleets in the chart's values."


class BridgeRefusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class BridgeClient:
    def __init__(self, session: aiohttp.ClientSession, url: str | None, token: str) -> None:
        self._session = session
        self._url = url
        self._token = token
        self._checks: dict[str, Recent[None]] = {}
        self._revoked: dict[str, str] = {}
        """The bridge's reason for each run that it has shut out, which is for good."""

    def run_of(self, request: web.Request) -> str | None:
        """Returns the run whose key the request carries, if it carries a run key."""
        return keys.run_of(presented_key(request), self._token)

    async def check(self, run: str | None, *, changes_weights: bool = False) -> None:
        """Raises if the run has been shut out. It goes before a step that the gateway takes itself."""
        await self.ask(bridge.CheckRun(changes_weights), run)

    async def check_recently(self, run: str) -> None:
        """Raises if the run is known to be shut out. Generation goes on while the bridge cannot say."""
        if run not in self._checks:
            self._checks[run] = Recent(partial(self._try_check, run), lambda: _RECHECK_SECONDS)
        if run not in self._revoked:
            await self._checks[run].get()
        if run in self._revoked:
            raise BridgeRefusal(bridge.REVOKED, self._revoked[run])

    async def ask(self, order: bridge.BridgeRequest, run: str | None) -> bridge.Outcome:
        if self._url is None:
            raise BridgeRefusal(_NO_BRIDGE, _UNLISTED)
        try:
            async with await self._post(self._url, msgspec.json.encode(order), run) as reply:
                answer = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BridgeRefusal(503, f"The bridge did not answer: {error}") from error
        if reply.status == 401:
            raise BridgeRefusal(_NO_BRIDGE, _UNLISTED)
        if reply.status == bridge.REVOKED and run:
            self._revoked[run] = http.message_of(answer)
        if not reply.ok:
            raise BridgeRefusal(reply.status, http.message_of(answer))
        return msgspec.json.decode(answer, type=bridge.Outcome)

    async def _try_check(self, run: str) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_TIMEOUT_SECONDS):
                    await self.check(run)
        except BridgeRefusal as refusal:
            if refusal.status == _NO_BRIDGE:  # nothing could ever revoke this key
                raise

    async def _post(self, url: str, body: bytes, run: str | None) -> aiohttp.ClientResponse:
        """Outlasts a restart of the bridge, since trainers give up at the first error."""
        query = {bridge.RUN_PARAMETER: run} if run else {}
        post = partial(self._session.post, url, params=query, data=body, headers=http.bearer(self._token))
        for _ in range(_CONNECTION_TRIES):
            try:
                return await post()
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(1)
        return await post()
