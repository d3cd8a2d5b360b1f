"""Calls a fleet's gateway, and tries again when a gateway or a replica is lost."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import aiohttp
import msgspec
from yarl import URL

from rollout_fleet.client.errors import FleetError, Unavailable
from rollout_fleet.protocol import http
from rollout_fleet.protocol.relay import open_session

MAX_OPEN_REQUESTS = 512
"""Further requests wait their turn. This stays well under the usual limit of 1,024 open files."""
_FIRST_CONTACT_SECONDS = 5
_OUTAGE_SECONDS = 300
_RETRY_SECONDS = 0.5

_Lookup = Callable[[], Awaitable[str]]


class _Transient(Exception):
    """The same request may well succeed in a moment."""


class GatewayClient:
    def __init__(
        self, url: str, token: str | None, find_token: _Lookup | None, forward: _Lookup | None
    ) -> None:
        """`forward` gives another URL, for when the name in `url` is unknown here."""
        self._forward = forward
        self.url = url.rstrip("/")
        self._token = token
        self._find_token = find_token
        self._finding = asyncio.Lock()
        self._session = open_session()
        self._slots = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._has_answered = False

    async def close(self) -> None:
        await self._session.close()

    async def generate(self, path: str, body: Mapping[str, object]) -> bytes:
        async with self._slots:
            return await self.post(path, body)

    async def post(self, path: str, body: Mapping[str, object]) -> bytes:
        loop, failing_since = asyncio.get_running_loop(), None
        while True:
            try:
                return await self._post_with_token(path, msgspec.json.encode(body))
            except (_Transient, aiohttp.ClientError) as error:
                if isinstance(error, aiohttp.ClientConnectorDNSError) and await self._forwarded(error.host):
                    continue
                failing_since = failing_since or loop.time()
                if not self._has_answered and loop.time() - failing_since > _FIRST_CONTACT_SECONDS:
                    raise Unavailable(f"Cannot reach the gateway at {self.url}: {error}") from error
                if loop.time() - failing_since > _OUTAGE_SECONDS:
                    raise Unavailable(f"The fleet has not served for {_OUTAGE_SECONDS} s: {error}") from error
            await asyncio.sleep(_RETRY_SECONDS)

    async def _forwarded(self, unknown_host: str) -> bool:
        """Returns whether the URL has moved away from that host. A name that once worked is only retried."""
        async with self._finding:
            if self._forward and not self._has_answered:
                self.url, self._forward = await self._forward(), None
        return URL(self.url).raw_host != unknown_host

    async def _post_with_token(self, path: str, body: bytes) -> bytes:
        """The token is looked up only once a route asks for it, so most trainers need no right to Secrets."""
        token = self._token
        status, answer = await self._send(path, body)
        if status == 401 and self._find_token:
            async with self._finding:
                if self._token == token:
                    self._token = await self._find_token()
            status, answer = await self._send(path, body)
        if status != 200:
            raise FleetError(f"The fleet answered {status}: {_message_of(answer)}")
        return answer

    async def _send(self, path: str, body: bytes) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"} | (http.bearer(self._token) if self._token else {})
        async with self._session.post(self.url + path, data=body, headers=headers) as response:
            self._has_answered = True
            answer = await response.read()
        if response.headers.get(http.REFUSAL_HEADER) == http.PAUSED:
            raise Unavailable(_message_of(answer))
        if response.status in (502, 503, 504):
            raise _Transient(_message_of(answer))
        return response.status, answer


def _message_of(answer: bytes) -> str:
    try:
        return str(msgspec.json.decode(answer)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return answer[:300].decode(errors="replace")
