"""Sends requests to the API server, with credentials that are renewed and with patience for throttling."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import aiohttp
import msgspec

from rollout_fleet.api.meta import Manifest
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.kube.login import Login, log_in
from rollout_fleet.runtime import clock, network
from rollout_fleet.runtime.retry import backoff

_JSON = "application/json"
_CALL_SECONDS = 30
_HEARTBEAT_SECONDS = 60
_THROTTLED_SECONDS = 60
"""How long a call is repeated while the API server answers 429."""
_KEPT_LOGINS = 8


class ApiSession:
    """The connections to one API server. It knows HTTP and credentials, and no kind of object."""

    def __init__(self, login: Login) -> None:
        self._login = login
        self._earlier_logins: list[Login] = []
        """Logins that were replaced. Calls and watches may still be open on their connections."""
        self._renewing = asyncio.Lock()
        self._websockets: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        for login in (*self._earlier_logins, self._login):
            await login.api.close()
        if self._websockets:
            await self._websockets.close()

    async def call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Manifest | None = None,
        content_type: str = _JSON,
    ) -> Manifest:
        """Returns the decoded body of the response."""
        async with self.request(method, path, query or {}, body, content_type) as response:
            answer: Manifest = msgspec.json.decode(await response.read())
            return answer

    @contextlib.asynccontextmanager
    async def request(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: Manifest | None = None,
        content_type: str = _JSON,
        timeout: float = _CALL_SECONDS,
        accept: str = _JSON,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. Any other, or a failure while it is read, raises KubeError."""

        async def send(api: Any) -> aiohttp.ClientResponse:
            headers = {"Accept": accept, "Content-Type": content_type}
            _, url, headers, *_ = await api.param_serialize(
                method, path, None, list(query.items()), headers, auth_settings=["BearerToken"]
            )
            answer = await api.call_api(method, url, headers, body, _request_timeout=timeout)
            response: aiohttp.ClientResponse = answer.response
            return response

        try:
            async with await self._send_until_admitted(send) as response:
                if not response.ok:
                    raise KubeError(response.status, _message_of(await response.text(errors="replace")))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            host = self._login.api.configuration.host
            raise KubeError(0, f"The API server at {host} did not answer: {error or 'timed out'}") from error

    async def open_websocket(
        self, path: str, query: dict[str, str], protocol: str
    ) -> aiohttp.ClientWebSocketResponse:
        """Opens a WebSocket, or raises aiohttp's error or TimeoutError."""
        api = (await self._valid_login()).api
        _, url, headers, *_ = await api.param_serialize(
            "GET", path, None, list(query.items()), {}, auth_settings=["BearerToken"]
        )
        # The library's own session has room for too few connections at once.
        self._websockets = self._websockets or network.open_session(use_proxy=True)
        async with asyncio.timeout(_CALL_SECONDS):
            return await self._websockets.ws_connect(
                url,
                headers=headers,
                protocols=[protocol],
                ssl=api.rest_client.ssl_context,
                server_hostname=api.configuration.tls_server_name,
                proxy=api.configuration.proxy,
                heartbeat=_HEARTBEAT_SECONDS,
            )

    async def _send_until_admitted(
        self, send: Callable[[Any], Awaitable[aiohttp.ClientResponse]]
    ) -> aiohttp.ClientResponse:
        """Repeats a call that gets 401 or 429. That is safe, as the server has not acted on it."""
        pauses = retry_pauses()
        deadline = clock.monotonic() + _THROTTLED_SECONDS
        while True:
            login = await self._valid_login()
            response = await send(login.api)
            if response.status == 401:
                response.release()
                response = await send((await self._renew(login)).api)
            if response.status != 429:
                return response
            retry_after = response.headers.get("Retry-After", "")
            pause = next(pauses) + (int(retry_after) if retry_after.isdecimal() else 0)
            if clock.monotonic() + pause > deadline:
                return response
            response.release()
            await asyncio.sleep(pause)

    async def _valid_login(self) -> Login:
        return await self._renew(self._login) if self._login.has_expired else self._login

    async def _renew(self, stale: Login) -> Login:
        """Logs in again with a new client, since a connection keeps its first certificate."""
        async with self._renewing:
            if self._login is stale:
                self._login = await log_in(stale.context)
                self._earlier_logins.append(stale)
                if len(self._earlier_logins) > _KEPT_LOGINS:
                    await self._earlier_logins.pop(0).api.close()
        return self._login


def retry_pauses() -> Iterator[float]:
    """Yields the seconds to wait before each further try of a call. The first comes at once."""
    return itertools.chain([0], backoff(0.25, 2))


def _message_of(body: str) -> str:
    """Returns the message of the API server's Status object, or the start of any other body."""
    try:
        return str(msgspec.json.decode(body)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return body.strip()[:500]
