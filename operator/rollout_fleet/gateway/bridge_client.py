"""Asks the bridge for what only Kubernetes can do."""

import asyncio

import aiohttp
import msgspec

from rollout_fleet.protocol import bridge, http

_CONNECTION_TRIES = 30
_UNLISTED = "This route needs the bridge. Add the fleet's name to bridge.fleets in the chart's values."


class BridgeRefusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class BridgeClient:
    def __init__(self, session: aiohttp.ClientSession, url: str | None, token: str) -> None:
        self._session = session
        self._url = url
        self._headers = http.bearer(token)

    async def ask(self, order: bridge.Order) -> bridge.Outcome:
        if self._url is None:
            raise BridgeRefusal(501, _UNLISTED)
        try:
            async with await self._post(self._url, msgspec.json.encode(order)) as reply:
                answer = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BridgeRefusal(503, f"The bridge did not answer: {error}") from error
        if reply.status == 401:
            raise BridgeRefusal(501, _UNLISTED)
        if not reply.ok:
            raise BridgeRefusal(reply.status, http.message_of(answer))
        return msgspec.json.decode(answer, type=bridge.Outcome)

    async def _post(self, url: str, body: bytes) -> aiohttp.ClientResponse:
        """Outlasts a restart of the bridge, since trainers give up at the first error."""
        for _ in range(_CONNECTION_TRIES):
            try:
                return await self._session.post(url, data=body, headers=self._headers)
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(1)
        return await self._session.post(url, data=body, headers=self._headers)
