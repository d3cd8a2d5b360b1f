"""An agent's reports as a stream of JSON lines: one whenever its state changes, so that nobody polls.

Release 0.1 knows no `stream`. Its agents answer with one report, and its followers ask for one at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import AGENT_STATUS_PATH, STATUS_HOLD_SECONDS, AgentStatus
from rollout_fleet.runtime.http.server import json_response
from rollout_fleet.runtime.signal import Signal

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=3, sock_read=STATUS_HOLD_SECONDS + 10)
_RETRY_SECONDS = 0.5


async def serve_statuses(
    request: web.Request, agent_status: Callable[[], AgentStatus], changes: Signal
) -> web.StreamResponse:
    """A quiet agent sends an empty line now and then, by which a follower tells it from a frozen one."""
    sent, latest = request.query.get("after"), AgentStatus()

    def has_news() -> bool:
        nonlocal latest
        latest = agent_status()
        return latest.revision != sent

    if "stream" not in request.query:
        await changes.until(has_news, STATUS_HOLD_SECONDS)
        return json_response(latest)

    stream = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with suppress(ConnectionError):
        await stream.prepare(request)
        while True:
            line = b""
            if await changes.until(has_news, STATUS_HOLD_SECONDS):
                await asyncio.sleep(0)  # the agent's loops take their first step, and it goes in one report
                latest = agent_status()
                sent, line = latest.revision, msgspec.json.encode(latest)
            await stream.write(line + b"\n")
    return stream


async def follow_statuses(
    session: aiohttp.ClientSession, url: str, token: str
) -> AsyncIterator[AgentStatus | None]:
    """Yields each new report for ever, and None whenever the agent stops answering."""
    latest: AgentStatus | None = None
    while True:
        query = {"after": latest.revision if latest else "", "stream": "true"}
        try:
            async with session.get(
                url + AGENT_STATUS_PATH,
                params=query,
                headers=bearer(token),
                timeout=_TIMEOUT,
                raise_for_status=True,
            ) as response:
                async for line in _newest_lines(response.content):
                    if (agent_status := msgspec.json.decode(line, type=AgentStatus)) != latest:
                        latest = agent_status
                        yield agent_status
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            if latest:
                latest = None
                yield None
            await asyncio.sleep(_RETRY_SECONDS)


async def _newest_lines(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """A report is a whole state, so a follower that has fallen behind skips to the last."""
    rest = b""
    async for data in content.iter_any():
        lines, _, rest = (rest + data).rpartition(b"\n")
        if newest := lines.rstrip().rpartition(b"\n")[2]:
            yield newest
    if rest:
        yield rest
