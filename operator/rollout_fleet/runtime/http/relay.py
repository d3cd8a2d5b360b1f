"""Passes an answer from one HTTP hop to the next. The agent and the gateway both do this."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
from aiohttp import web

from rollout_fleet.protocol.http import EVENT_STREAM, REFUSAL_HEADER, REPLICA_LOST, VERSION_GONE
from rollout_fleet.runtime.http.server import error_event

DONE = b"data: [DONE]\n\n"
_Screen = Callable[[bytes], Awaitable[bytes]]
_PASSED_HEADERS = ("Content-Type", "Retry-After", REFUSAL_HEADER)


class Mixed(Exception):
    """The answer has a token of another version than the one that its request named."""


async def _unchanged(data: bytes) -> bytes:
    return data


async def relay(
    request: web.Request,
    upstream: aiohttp.ClientResponse,
    screen: _Screen = _unchanged,
) -> web.StreamResponse:
    """Raises ClientError only while the caller has seen nothing, so that the request can be sent again.

    Each part goes through `screen`, which may change or delay it, or raise ClientError or Mixed.
    """
    headers = {name: upstream.headers[name] for name in _PASSED_HEADERS if name in upstream.headers}
    if upstream.content_type != EVENT_STREAM:
        return web.Response(status=upstream.status, headers=headers, body=await screen(await upstream.read()))

    events = await screen(await read_events(upstream.content))
    if not events:
        raise aiohttp.ClientPayloadError("The stream ended before it began.")
    response = web.StreamResponse(status=upstream.status, headers=headers)
    with suppress(ConnectionError):  # the caller left; closing `upstream` frees its slot in the engine
        await response.prepare(request)
        if ending := await _pump(events, upstream.content, response, screen):
            await response.write(ending)
    return response


async def _pump(
    events: bytes, source: aiohttp.StreamReader, response: web.StreamResponse, screen: _Screen
) -> bytes:
    """Returns the error event that the stream still needs, so that one which broke never looks finished."""
    while events:
        await response.write(last := events)
        try:
            events = await screen(await read_events(source))
        except Mixed as error:
            return error_event(str(error), VERSION_GONE, "VersionGone")
        except aiohttp.ClientError:
            break
    has_ending = last.endswith(DONE) or last.rpartition(b"data: ")[2].startswith(b'{"error"')
    return b"" if has_ending else error_event(REPLICA_LOST)


async def read_events(content: aiohttp.StreamReader) -> bytes:
    """All whole events that have arrived, or nothing at the end of the stream."""
    events = await content.readany()
    while events and not events.endswith(b"\n\n") and (more := await content.readany()):
        events += more
    if events and not events.endswith(b"\n\n"):
        raise aiohttp.ClientPayloadError("The stream ended inside an event.")
    return events
