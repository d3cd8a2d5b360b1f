"""Carries one request to its end, over as many replicas as that takes."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web

from rollout_fleet.gateway.continuation.lookups import Lookups
from rollout_fleet.gateway.continuation.partial_response import Failed, PartialResponse
from rollout_fleet.gateway.continuation.request import CHECKPOINT_TOKENS, GenerationRequest
from rollout_fleet.gateway.continuation.whole_reply import whole_reply
from rollout_fleet.gateway.guards.request_limits import PromptSize
from rollout_fleet.gateway.routing.dispatch import Dispatcher, NoTurn
from rollout_fleet.gateway.routing.pool import Endpoint
from rollout_fleet.gateway.routing.waiting import Ticket
from rollout_fleet.protocol import http
from rollout_fleet.protocol.replica import AgentStatus
from rollout_fleet.protocol.version_constraint import VersionConstraint
from rollout_fleet.runtime.http.relay import DONE, read_events, relay
from rollout_fleet.runtime.http.server import error_event, error_response, refusal

_MAX_ATTEMPTS = 5
"""A request may itself be what breaks engines, so it is not sent to every one in turn."""
_MAX_BOUNCES = 4
"""After so many replicas that other gateways have filled, a request waits in the next one's engine."""


@dataclass(frozen=True)
class Upstream:
    """What all of a gateway's requests share."""

    session: aiohttp.ClientSession
    headers: dict[str, str]
    dispatcher: Dispatcher
    fleet: str


class Generation:
    """With an `order`, the answer is followed token by token. Without, it is only passed on."""

    def __init__(
        self,
        request: web.Request,
        body: bytes,
        size: PromptSize,
        order: GenerationRequest | None,
        upstream: Upstream,
    ) -> None:
        self._request = request
        self._body = body
        self._size = size
        self._order = order
        self._upstream = upstream
        self._answer = PartialResponse(order) if order else None
        self._stream: web.StreamResponse | None = None
        self._events: list[bytes] = []
        self._bounces = self._refusals = self._losses = 0

    async def run(self, ticket: Ticket) -> web.StreamResponse:
        try:
            while self._refusals + self._losses < _MAX_ATTEMPTS:
                async with self._upstream.dispatcher.turn(ticket) as endpoint:
                    response = await self._attempt(endpoint, ticket)
                if response is not None or (response := await self._after_loss(ticket)) is not None:
                    return response
            # If every replica broke on it, the fault is the request's, and a second try would do no better.
            status, kind = (503, http.UNAVAILABLE) if self._refusals else (500, "InternalServerError")
            raise NoTurn(status, kind, f"{_MAX_ATTEMPTS} replicas failed to answer the request.")
        except NoTurn as no_turn:
            return await self._fail(no_turn.status, no_turn.kind, str(no_turn))
        except ConnectionResetError:
            return (
                web.Response() if self._stream is None else self._stream
            )  # the caller left, which has freed its slot

    async def _attempt(self, endpoint: Endpoint, ticket: Ticket) -> web.StreamResponse | None:
        """None if the request is to go elsewhere."""
        headers, seen = self._upstream.headers | ticket.demand.headers(), endpoint.agent_status
        if ticket.slots and ticket.found_a_slot and self._bounces < _MAX_BOUNCES:
            headers[http.IF_FREE_HEADER] = "1"
        if seen and not (self._answer and self._answer.has_begun):
            self._fit_to(seen)
        was_taken, length = False, self._answer.length if self._answer else 0
        try:
            path, body = self._request.path, self._body
            if self._answer:
                path, body = await self._answer.next_request(
                    Lookups(self._upstream.session, endpoint.url, self._upstream.headers)
                )
            async with self._upstream.session.request(
                self._request.method, endpoint.url + path, data=body, headers=headers
            ) as reply:
                refusal_kind = reply.headers.get(http.REFUSAL_HEADER)
                if refusal_kind == http.FULL:
                    self._bounces += 1
                    endpoint.found_full()
                    return None
                if refusal_kind != http.UNAVAILABLE and reply.status != 401:
                    was_taken = True
                    response = await self._pass_on(reply)
                    endpoint.freed_a_slot()
                    return response
        except (aiohttp.ClientError, msgspec.DecodeError):
            if self._request.transport is None or self._request.transport.is_closing():
                raise ConnectionResetError from None
        if not was_taken:
            self._refusals += 1
            endpoint.failed(seen)
        elif self._answer and self._answer.length >= length + CHECKPOINT_TOKENS:
            self._refusals = self._losses = 0  # a long answer may outlive any number of replicas
        else:
            self._losses += 1
        return None

    def _fit_to(self, engine: AgentStatus) -> None:
        """Takes in the limits and defaults of the engine that is to begin the answer."""
        self._size.check_against(engine.max_model_len)
        if self._order is None:
            return
        self._order.take_defaults(engine.request_defaults)
        # Routed experts come only with a whole answer, and from the engine that made all of it.
        if engine.returns_experts or self._order.is_penalized_by(engine.request_defaults):
            self._answer = None

    async def _pass_on(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        answer = self._answer
        if answer is None or (reply.content_type != http.EVENT_STREAM and not answer.has_begun):
            return await relay(self._request, reply)
        if reply.content_type != http.EVENT_STREAM:
            is_paused = reply.headers.get(http.REFUSAL_HEADER) == http.PAUSED
            message = f"The answer could not be continued: {http.message_of(await reply.read())}"
            raise NoTurn(503, http.PAUSED if is_paused else http.UNAVAILABLE, message)
        while events := await read_events(reply.content):
            taken = []
            try:
                for line in io.BytesIO(events):  # this finds the ends of lines faster than split does
                    if line.startswith(b"data: {"):
                        taken.append(await answer.take(line[6:-1]))
            except Failed as error:
                if error.failure.code < 500:
                    raise NoTurn(error.failure.code, error.failure.type, str(error)) from None
                break
            finally:
                await self._deliver(taken)
        if not answer.is_finished:
            raise aiohttp.ClientPayloadError("The stream ended with no last chunk.")
        return await self._finish(answer)

    async def _after_loss(self, ticket: Ticket) -> web.StreamResponse | None:
        """Gets ready for the next replica, unless no other is needed."""
        answer = self._answer
        if answer is None or self._order is None or not answer.has_begun:
            return None
        if answer.is_finished or (answer.is_spent and answer.can_continue):
            return await self._finish(answer)
        if not answer.can_continue:
            if self._stream is not None:
                raise NoTurn(502, "ReplicaLost", http.REPLICA_LOST)
            self._answer, self._events = PartialResponse(self._order), []
        elif (version := answer.last_version) and not ticket.demand.exact:
            ticket.demand = VersionConstraint(version)  # a trajectory's versions never go back
        return None

    async def _deliver(self, events: Sequence[bytes], end: bytes = b"") -> None:
        """A chat's opening chunk waits for the first token, so that until then the answer can begin again."""
        self._events += events
        if self._order and self._order.streams and self._answer and (self._answer.length or end):
            events, self._events = self._events, []
            if self._stream is None:
                self._stream = web.StreamResponse(headers={"Content-Type": http.EVENT_STREAM})
                await self._stream.prepare(self._request)
            await self._stream.write(b"".join([b"data: %b\n\n" % event for event in events]) + end)

    async def _finish(self, answer: PartialResponse) -> web.StreamResponse:
        assert self._order
        await self._deliver(answer.ending(), DONE)
        if self._stream is not None:
            return self._stream
        return web.Response(
            body=whole_reply(self._order, self._events, self._upstream.fleet), content_type="application/json"
        )

    async def _fail(self, status: int, kind: str, message: str) -> web.StreamResponse:
        if self._stream is not None:
            with suppress(ConnectionError):
                is_lost = status >= 500
                await self._stream.write(error_event(message, *(() if is_lost else (status, kind))))
            return self._stream
        if status == 503:
            return refusal(kind, message)
        response = error_response(status, kind, message)
        if status == 429:
            response.headers["Retry-After"] = "1"
        return response
