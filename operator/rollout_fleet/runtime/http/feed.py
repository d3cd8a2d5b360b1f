"""An agent's status as a stream of JSON lines, one for each change. The operator and gateways follow it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import AGENT_STATUS_PATH, STATUS_HOLD_SECONDS, AgentStatus
from rollout_fleet.runtime.signal import Signal

_QUERY = {"stream": "true"}
"""Some agents that outlive an upgrade stream only when asked to."""
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=3, sock_read=STATUS_HOLD_SECONDS + 10)
_RETRY_SECONDS = 0.5


async def serve_statuses(
    request: web.Request, read_status: Callable[[], AgentStatus], changes: Signal
) -> web.StreamResponse:
    """Streams the present status, and then each new revision, until the caller leaves.

    A quiet agent sends an empty line now and then, by which the caller can tell it from a frozen one.
    """
    sent_revision: str | None = None

    def has_changed() -> bool:
        return read_status().revision != sent_revision

    stream = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with suppress(ConnectionError):
        await stream.prepare(request)
        while True:
            line = b""
            if await changes.until(has_changed, STATUS_HOLD_SECONDS):
                await asyncio.sleep(0)  # the agent's first reaction to the change then goes in the same line
                status = read_status()
                sent_revision, line = status.revision, msgspec.json.encode(status)
            await stream.write(line + b"\n")
    return stream


async def follow_statuses(
    session: aiohttp.ClientSession, url: str, token: str
) -> AsyncIterator[AgentStatus | None]:
    """Yields each new status of the agent at `url`, for ever, and None whenever it stops answering."""
    while True:
        status: AgentStatus | None = None
        with suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            async with session.get(
                url + AGENT_STATUS_PATH,
                params=_QUERY,
                headers=bearer(token),
                timeout=_TIMEOUT,
                raise_for_status=True,
            ) as response:
                async for line in _newest_lines(response.content):
                    previous, status = status, msgspec.json.decode(line, type=AgentStatus)
                    if status != previous:
                        yield status
        if status is not None:
            yield None
        await asyncio.sleep(_RETRY_SECONDS)


async def _newest_lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Yields the last whole line of each read. A status is complete, so the ones before it are not needed."""
    unfinished = b""
    async for data in content.iter_any():
        lines, _, unfinished = (unfinished + data).rpartition(b"\n")
        if newest := lines.rstrip().rpartition(b"\n")[2]:
            yield newest
