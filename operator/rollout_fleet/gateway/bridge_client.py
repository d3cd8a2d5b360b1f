"""Asks the bridge for what only Kubernetes can do, and whether a run's key is still valid."""

import asyncio
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec
from aiohttp import web

from rollout_fleet.protocol import bridge, http, keys
from rollout_fleet.runtime.http.server import presented_key
from rollout_fleet.runtime.recent import Recent
from rollout_fleet.runtime.retry import retry

_RESTART_SECONDS = 30
"""How long a call waits for a bridge that is restarting. Trainers give up at their first error."""
_RECHECK_SECONDS = 5
"""How long a run key that the bridge has confirmed may generate before the bridge is asked again."""
_RECHECK_TIMEOUT_SECONDS = 1
_NO_BRIDGE = 501
_UNLISTED = "This call needs the bridge. Add the fleet's name to bridge.fleets in the chart's values."


class BridgeRefusal(Exception):
    """The bridge did not do what was asked. `status` is the one that the trainer should get."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class BridgeClient:
    """The gateway's side of the bridge. A `run` of None stands for a caller with the fleet's token."""

    def __init__(self, session: aiohttp.ClientSession, url: str | None, token: str) -> None:
        self._session = session
        self._url = url
        self._token = token
        self._checks: dict[str, Recent[None]] = {}
        self._revoked: dict[str, str] = {}
        """The bridge's reason for each run whose key it has revoked, which is for good."""

    def run_of(self, request: web.Request) -> str | None:
        """Returns the run whose key the request carries, if it carries a run key."""
        return keys.run_of(presented_key(request), self._token)

    async def check(self, run: str | None, *, changes_weights: bool = False) -> None:
        """Raises if the run's key is revoked. It goes before any change that the gateway makes itself."""
        await self.ask(bridge.CheckRun(changes_weights), run)

    async def check_recently(self, run: str) -> None:
        """Raises if the run's key is known to be revoked. Generation goes on while the bridge is down."""
        if run not in self._checks:
            self._checks[run] = Recent(partial(self._try_check, run), lambda: _RECHECK_SECONDS)
        if run not in self._revoked:
            await self._checks[run].get()
        if run in self._revoked:
            raise BridgeRefusal(bridge.REVOKED, self._revoked[run])

    async def ask(self, request: bridge.BridgeRequest, run: str | None) -> bridge.Outcome:
        """Has the bridge carry out `request` for a run, or raises BridgeRefusal."""
        if self._url is None:
            raise BridgeRefusal(_NO_BRIDGE, _UNLISTED)
        post = partial(
            self._session.post,
            self._url,
            params={bridge.RUN_PARAMETER: run} if run else {},
            data=msgspec.json.encode(request),
            headers=http.bearer(self._token),
        )
        try:
            # Only a failure to connect is retried, since the bridge has then seen nothing.
            response = await retry(post, on=aiohttp.ClientConnectorError, within=_RESTART_SECONDS, pause=1)
            async with response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BridgeRefusal(503, f"The bridge did not answer: {error}") from error
        if response.status == 401:
            raise BridgeRefusal(_NO_BRIDGE, _UNLISTED)
        if response.status == bridge.REVOKED and run:
            self._revoked[run] = http.message_of(body)
        if not response.ok:
            raise BridgeRefusal(response.status, http.message_of(body))
        return msgspec.json.decode(body, type=bridge.Outcome)

    async def _try_check(self, run: str) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_TIMEOUT_SECONDS):
                    await self.check(run)
        except BridgeRefusal as refusal:
            if refusal.status == _NO_BRIDGE:  # nothing could ever revoke this key
                raise
