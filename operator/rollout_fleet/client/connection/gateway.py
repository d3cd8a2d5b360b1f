"""Calls a fleet's gateway, and tries again when a gateway or a replica is lost."""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import aiohttp
import msgspec
from yarl import URL

from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.connection.keyring import Keyring
from rollout_fleet.client.errors import FleetError, Paused, Unavailable
from rollout_fleet.protocol import http, keys
from rollout_fleet.runtime.network import open_session
from rollout_fleet.runtime.open_files import allow_open_files

_MAX_OPEN_REQUESTS = 16_384
"""Further requests wait their turn. One address can be reached from only about 28,000 local ports."""
_FIRST_OPEN_REQUESTS = 128
"""So many fit under any usual limit on open files."""
_FIRST_CONTACT_SECONDS = 5
_OUTAGE_SECONDS = 300
_SERVED_SECONDS = 5
"""A request that a gateway had for so long before it was lost ends any earlier outage."""
_FIRST_RETRY_SECONDS = 0.05
_LAST_RETRY_SECONDS = 1
_KEY_TRIES = 8
"""While a key is being rotated, some gateways take only the old one and some only the new one."""

ForwardPort = Callable[[], Awaitable[str]]

_jitter = random.Random()  # the shared generator may be the trainer's, and seeded


class GatewayRefusal(FleetError):
    """The fleet answered with an error that a second try would not change."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return f"The fleet answered {self.status}: {self.args[1]}"


class _Transient(Exception):
    """The same request may well succeed in a moment."""


class _Busy(Exception):
    """The gateway's queue is full. The fleet works, so this is no outage."""


class _Call(NamedTuple):
    method: str
    path: str
    body: bytes
    query: Mapping[str, str] | None = None
    headers: Mapping[str, str] | None = None


class _Reply(NamedTuple):
    status: int
    body: bytes
    challenge: str


class GatewayClient:
    def __init__(
        self, url: str, token: str | None, api: FleetApi | None, forward_port: ForwardPort | None = None
    ) -> None:
        """With `forward_port`, a port is forwarded if the name in `url` is unknown here."""
        self.url, password = split_url(url)
        self._keyring = Keyring(self.url, token or password, api)
        self._forward = forward_port
        self._forwarding = asyncio.Lock()
        self._session = open_session()
        self._turns = asyncio.Semaphore(_FIRST_OPEN_REQUESTS)
        self._has_widened = False
        self._has_answered = False

    async def close(self) -> None:
        await self._session.close()

    async def generate(
        self, path: str, body: Mapping[str, object], headers: Mapping[str, str] | None = None
    ) -> bytes:
        if self._turns.locked() and not self._has_widened:
            self._widen()
        async with self._turns:
            return await self._retry(_Call("POST", path, msgspec.json.encode(body), headers=headers))

    async def capacity(self, withheld: http.Withheld | None = None) -> http.Capacity:
        query = {name: str(value) for name, value in msgspec.to_builtins(withheld or {}).items()}
        return msgspec.json.decode(await self.call("GET", http.SLOTS_PATH, query=query), type=http.Capacity)

    async def post(self, path: str, body: Mapping[str, object]) -> bytes:
        return await self.call("POST", path, msgspec.json.encode(body))

    async def call(
        self, method: str, path: str, body: bytes = b"", query: Mapping[str, str] | None = None
    ) -> bytes:
        """The call may be sent more than once. Any final answer but 200 raises `GatewayRefusal`."""
        return await self._retry(_Call(method, path, body, query))

    def _widen(self) -> None:
        """Each request takes a socket. Half of the process's open files are left for the trainer."""
        self._has_widened = True
        for _ in range(allow_open_files(2 * _MAX_OPEN_REQUESTS) // 2 - _FIRST_OPEN_REQUESTS):
            self._turns.release()

    async def _retry(self, call: _Call) -> bytes:
        loop, failing_since, pause = asyncio.get_running_loop(), None, _FIRST_RETRY_SECONDS
        while True:
            sent = loop.time()
            try:
                return await self._send_with_key(call)
            except _Busy:
                failing_since = None
            except (_Transient, aiohttp.ClientError) as error:
                if isinstance(error, aiohttp.ClientConnectorDNSError) and await self._forwarded(error.host):
                    continue
                was_served = not isinstance(error, _Transient | aiohttp.ClientConnectorError | TimeoutError)
                if was_served and loop.time() - sent > _SERVED_SECONDS:
                    failing_since = None
                failing_since = failing_since or loop.time()
                if not self._has_answered and loop.time() - failing_since > _FIRST_CONTACT_SECONDS:
                    raise Unavailable(f"Cannot reach the gateway at {self.url}: {error}") from error
                if loop.time() - failing_since > _OUTAGE_SECONDS:
                    raise Unavailable(f"The fleet has not served for {_OUTAGE_SECONDS} s: {error}") from error
            # A lost gateway fails all its requests at once, and they should not all come back at once.
            await asyncio.sleep(pause * _jitter.uniform(0.5, 1.5))
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    async def _forwarded(self, unknown_host: str) -> bool:
        """Returns whether the URL has moved away from that host. A name that once worked is only retried."""
        async with self._forwarding:
            if self._forward and not self._has_answered:
                self.url, self._forward = await self._forward(), None
        return URL(self.url).raw_host != unknown_host

    async def _send_with_key(self, call: _Call) -> bytes:
        for _ in range(_KEY_TRIES):
            reply = await self._send(call, key := self._keyring.key_for(call.path))
            if reply.status != 401:
                break
            if not await self._keyring.replace(key, call.path, keys.read_challenge(reply.challenge)):
                break
        if reply.status != 200:
            raise GatewayRefusal(reply.status, http.message_of(reply.body))
        return reply.body

    async def _send(self, call: _Call, key: str | None) -> _Reply:
        headers = {"Content-Type": "application/json", **(call.headers or {})}
        if key:
            headers |= http.bearer(key)
        async with self._session.request(
            call.method, self.url + call.path, params=call.query, data=call.body or None, headers=headers
        ) as response:
            self._has_answered = True
            answer = await response.read()
        if response.headers.get(http.REFUSAL_HEADER) == http.PAUSED:
            raise Paused(http.message_of(answer))
        if response.status == 429:
            raise _Busy
        if response.status in (502, 503, 504):
            raise _Transient(http.message_of(answer))
        return _Reply(response.status, answer, response.headers.get(keys.CHALLENGE_HEADER, ""))


def split_url(url: str) -> tuple[str, str | None]:
    """Returns a gateway's URL without its password, which errors and logs would show, and that password."""
    try:
        parsed = URL(url.strip())
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        shown = re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL)
        raise ValueError(f"The URL must be http://HOST or https://HOST, with any port, but it is {shown!r}.")
    return str(parsed.with_user(None)).rstrip("/"), parsed.password
