"""Gives the caller its response in the form that it asked for, whichever replicas the chunks came from."""

from collections.abc import Sequence
from contextlib import suppress

from aiohttp import web

from rollout_fleet.gateway.continuation.partial_response import PartialResponse
from rollout_fleet.gateway.continuation.whole_response import join_chunks
from rollout_fleet.gateway.routing.dispatch import RequestFailed
from rollout_fleet.protocol.http import EVENT_STREAM
from rollout_fleet.runtime.http.relay import DONE
from rollout_fleet.runtime.http.server import error_event, error_response, refusal


class ResponseWriter:
    """Streams chunks to a caller that asked for a stream, and collects them for one that did not."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._stream: web.StreamResponse | None = None
        self._unsent: list[bytes] = []

    @property
    def has_begun(self) -> bool:
        """Whether the caller has seen anything, after which the response cannot be begun again."""
        return self._stream is not None

    async def write(self, partial: PartialResponse, chunks: Sequence[bytes], end: bytes = b"") -> None:
        """Takes the next chunks. A chat's opening chunk is held back until there is a token to go with it."""
        self._unsent += chunks
        if partial.request.streams and (partial.length or end):
            unsent, self._unsent = self._unsent, []
            if self._stream is None:
                self._stream = web.StreamResponse(headers={"Content-Type": EVENT_STREAM})
                await self._stream.prepare(self._request)
            await self._stream.write(b"".join([b"data: %b\n\n" % chunk for chunk in unsent]) + end)

    async def finish(self, partial: PartialResponse, model: str) -> web.StreamResponse:
        """Returns the finished response."""
        await self.write(partial, partial.missing_chunks(), DONE)
        if self._stream is not None:
            return self._stream
        body = join_chunks(partial.request, self._unsent, model)
        return web.Response(body=body, content_type="application/json")

    async def fail(self, error: RequestFailed) -> web.StreamResponse:
        """Returns an error response, or ends the stream with an error event if it has begun."""
        message = str(error)
        if self._stream is not None:
            is_lost = error.status >= 500
            event = error_event(message) if is_lost else error_event(message, error.status, error.kind)
            with suppress(ConnectionError):
                await self._stream.write(event)
            return self._stream
        if error.status == 503:
            return refusal(error.kind, message)
        response = error_response(error.status, error.kind, message)
        if error.status == 429:
            response.headers["Retry-After"] = "1"
        return response

    def abandon(self) -> web.StreamResponse:
        """Returns what the handler must return when nobody is left to read it."""
        return web.Response() if self._stream is None else self._stream
