"""An agent's reports as a stream of JSON lines: one whenever its state changes, so that nobody polls.

Release 0.1 knows no `stream`. Its agents answer with one report, and its followers ask for one at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from rollout_fleet.protocol.http import bearer, json_response
from rollout_fleet.protocol.replica import REPORT_HOLD_SECONDS, REPORT_PATH, Report
from rollout_fleet.protocol.signal import Signal

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=3, sock_read=REPORT_HOLD_SECONDS + 10)
_RETRY_SECONDS = 0.5


async def serve_reports(
    request: web.Request, report: Callable[[], Report], changes: Signal
) -> web.StreamResponse:
    """A quiet agent sends an empty line now and then, by which a follower tells it from a frozen one."""
    sent, latest = request.query.get("after"), Report()

    def has_news() -> bool:
        nonlocal latest
        latest = report()
        return latest.revision != sent

    if "stream" not in request.query:
        await changes.until(has_news, REPORT_HOLD_SECONDS)
        return json_response(latest)

    stream = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with suppress(ConnectionError):
        await stream.prepare(request)
        while True:
            line = b""
            if await changes.until(has_news, REPORT_HOLD_SECONDS):
                await asyncio.sleep(0)  # the agent's loops take their first step, and it goes in one report
                latest = report()
                sent, line = latest.revision, msgspec.json.encode(latest)
            await stream.write(line + b"\n")
    return stream


async def follow_reports(
    session: aiohttp.ClientSession, url: str, token: str
) -> AsyncIterator[Report | None]:
    """Yields each new report for ever, and None whenever the agent stops answering."""
    latest: Report | None = None
    while True:
        query = {"after": latest.revision if latest else "", "stream": "true"}
        try:
            async with session.get(
                url + REPORT_PATH,
                params=query,
                headers=bearer(token),
                timeout=_TIMEOUT,
                raise_for_status=True,
            ) as response:
                async for line in _newest_lines(response.content):
                    if (report := msgspec.json.decode(line, type=Report)) != latest:
                        latest = report
                        yield report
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
