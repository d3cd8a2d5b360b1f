"""Passes a response from one HTTP hop to the next, as the agent and the gateway both do."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
from aiohttp import web

from rollout_fleet.protocol.http import EVENT_STREAM, REFUSAL_HEADER, REPLICA_LOST, VERSION_GONE
from rollout_fleet.runtime.http.server import error_event

DONE = b"data: [DONE]\n\n"
_PASSED_HEADERS = ("Content-Type", "Retry-After", REFUSAL_HEADER)

_Transform = Callable[[bytes], Awaitable[bytes]]


class Mixed(Exception):
    """The response has a token of another version than the one that its request named."""


async def _unchanged(data: bytes) -> bytes:
    return data


async def relay(
    request: web.Request, upstream: aiohttp.ClientResponse, transform: _Transform = _unchanged
) -> web.StreamResponse:
    """Answers `request` with the upstream's response, whole or streamed.

    It raises ClientError only while the caller has seen nothing, so the request can then be sent again.
    Each part goes through `transform`, which may change or delay it, or raise ClientError or Mixed.
    """
    headers = passed_headers(upstream)
    if upstream.content_type != EVENT_STREAM:
        body = await transform(await upstream.read())
        return web.Response(status=upstream.status, headers=headers, body=body)

    events = await transform(await read_events(upstream.content))
    if not events:
        raise aiohttp.ClientPayloadError("The stream ended before it began.")
    response = web.StreamResponse(status=upstream.status, headers=headers)
    with suppress(ConnectionError):  # the caller left; closing `upstream` frees its slot in the engine
        await response.prepare(request)
        if ending := await _copy_events(events, upstream.content, response, transform):
            await response.write(ending)
    return response


def passed_headers(upstream: aiohttp.ClientResponse) -> dict[str, str]:
    """Returns those of a response's headers that the next hop needs."""
    return {name: upstream.headers[name] for name in _PASSED_HEADERS if name in upstream.headers}


async def read_events(content: aiohttp.StreamReader) -> bytes:
    """Returns all whole server-sent events that have arrived, or nothing at the end of the stream."""
    events = await content.readany()
    while events and not events.endswith(b"\n\n") and (more := await content.readany()):
        events += more
    if events and not events.endswith(b"\n\n"):
        raise aiohttp.ClientPayloadError("The stream ended inside an event.")
    return events


async def _copy_events(
    events: bytes, source: aiohttp.StreamReader, response: web.StreamResponse, transform: _Transform
) -> bytes:
    """Writes `events` and all that follow. Returns the error event that a broken stream must end with."""
    while events:
        await response.write(last := events)
        try:
            events = await transform(await read_events(source))
        except Mixed as error:
            return error_event(str(error), VERSION_GONE, "VersionGone")
        except aiohttp.ClientError:
            break
    has_ending = last.endswith(DONE) or last.rpartition(b"data: ")[2].startswith(b'{"error"')
    return b"" if has_ending else error_event(REPLICA_LOST)
