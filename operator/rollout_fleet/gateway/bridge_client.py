"""Asks the bridge for what only Kubernetes can do."""

import aiohttp
import msgspec

from rollout_fleet.protocol import bridge, http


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
            raise BridgeRefusal(501, "This route needs the bridge. Set bridge.replicas above 0 in the chart.")
        try:
            async with self._session.post(
                self._url, data=msgspec.json.encode(order), headers=self._headers
            ) as reply:
                answer = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BridgeRefusal(503, f"The bridge did not answer: {error}") from error
        if not reply.ok:
            raise BridgeRefusal(reply.status, http.message_of(answer))
        return msgspec.json.decode(answer, type=bridge.Outcome)
