"""Follows one agent's reports. The agent holds each request until its state changes, so nobody polls."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import REPORT_HOLD_SECONDS, REPORT_PATH, Report

_TIMEOUT = aiohttp.ClientTimeout(total=REPORT_HOLD_SECONDS + 10, sock_connect=3)
_RETRY_SECONDS = 0.5


async def follow_reports(
    session: aiohttp.ClientSession, url: str, token: str
) -> AsyncIterator[Report | None]:
    """Yields each new report for ever, and None whenever the agent stops answering."""
    latest: Report | None = None
    while True:
        query = {"after": latest.revision if latest else ""}
        try:
            async with session.get(
                url + REPORT_PATH,
                params=query,
                headers=bearer(token),
                timeout=_TIMEOUT,
                raise_for_status=True,
            ) as response:
                report = msgspec.json.decode(await response.read(), type=Report)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            report = None
        if report != latest:
            latest = report
            yield report
        if report is None:
            await asyncio.sleep(_RETRY_SECONDS)
