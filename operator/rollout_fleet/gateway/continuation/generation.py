"""Carries one request to its end, over as many replicas as that takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import aiohttp
import msgspec

from rollout_fleet.gateway.agent_client import AgentClient, AgentError, AgentReply
from rollout_fleet.gateway.continuation.detokenizer import ReplicaTokenizer
from rollout_fleet.gateway.continuation.partial_response import Failed
from rollout_fleet.gateway.continuation.request import CHECKPOINT_TOKENS, GenerationRequest
from rollout_fleet.gateway.continuation.response_writer import ResponseWriter
from rollout_fleet.gateway.guards.request_limits import PromptSize
from rollout_fleet.gateway.routing.dispatch import Dispatcher, OutOfAttempts, RequestFailed
from rollout_fleet.gateway.routing.endpoint import Endpoint
from rollout_fleet.gateway.routing.ticket import Ticket
from rollout_fleet.protocol import http
from rollout_fleet.protocol.replica import AgentStatus
from rollout_fleet.protocol.version_constraint import VersionConstraint
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.http.relay import EventSink, passed_headers, relay_events
from rollout_fleet.runtime.http.response import Response

_MAX_ATTEMPTS = 5
"""A request may itself be what breaks engines, so it is not sent to every one in turn."""
_REFUSAL = http.REFUSAL_HEADER.lower()


@dataclass(frozen=True)
class Upstream:
    """What all of a gateway's requests share."""

    agents: AgentClient
    dispatcher: Dispatcher
    fleet: str


@dataclass(slots=True)
class Call:
    """A request that has passed the guards."""

    method: str
    path: str
    body: bytes
    headers: Mapping[str, str]
    """Those of the caller's headers that the engine is to get."""
    size: PromptSize
    continuable: GenerationRequest | None = None
    """The parsed body, if another replica may go on with the response."""


class _Moved(Exception):
    """The response is to go on at an idle replica."""


class Generation:
    """One request and its attempts. If the response is a stream, it goes to `sink`.

    A continuable response is followed token by token, so that another replica can go on from any point. Any
    other response is only relayed, and can be begun again until the caller has seen a part of it.
    """

    def __init__(self, call: Call, ticket: Ticket, sink: EventSink, upstream: Upstream) -> None:
        self.queued_seconds = 0.0
        self._call = call
        self._ticket = ticket
        self._sink = sink
        self._upstream = upstream
        self._writer = ResponseWriter(call.continuable, sink, upstream.fleet) if call.continuable else None
        self._refusals = 0
        """Attempts that no engine took."""
        self._losses = 0
        """Attempts that broke off."""

    async def run(self, on_assigned: Callable[[], None] | None = None) -> AgentReply | None:
        """Returns the whole response, or None once the stream has ended.

        It calls `on_assigned` when it first gets a replica. It raises RequestFailed if no replica could
        answer, and ConnectionResetError if the caller has left.
        """
        while self._refusals + self._losses < _MAX_ATTEMPTS:
            queued_at = clock.monotonic()
            async with self._upstream.dispatcher.assign(self._ticket) as endpoint:
                self.queued_seconds += clock.monotonic() - queued_at
                if on_assigned:
                    on_assigned()
                    on_assigned = None
                outcome = await self._attempt(endpoint)
            if isinstance(outcome, AgentReply):
                return outcome
            if self._writer and self._writer.partial.has_all_tokens:
                return await self._writer.finish()
            if outcome:
                return None
            self._prepare_next_attempt()
        # If every replica broke on it, the fault is the request's, and a second try would do no better.
        status, kind = (503, http.UNAVAILABLE) if self._refusals else (500, "InternalServerError")
        raise OutOfAttempts(status, kind, f"{_MAX_ATTEMPTS} replicas failed to answer the request.")

    async def _attempt(self, endpoint: Endpoint) -> AgentReply | bool:
        """Returns one replica's whole response, or else whether it has streamed the response to its end."""
        status = endpoint.status
        if status and not (self._writer and self._writer.partial.has_begun):
            self._fit_to_engine(status)
        tokens_before = self._writer.partial.length if self._writer else 0
        was_taken = False
        try:
            path, body = await self._next_request(endpoint)
            headers = {**self._call.headers, **self._ticket.headers()}
            async with self._upstream.agents.forward(
                self._call.method, endpoint.url, path, body, headers
            ) as reply:
                refusal = reply.headers.get(_REFUSAL)
                if refusal == http.FULL:
                    self._upstream.dispatcher.note_full(self._ticket, endpoint)
                    return False
                if refusal != http.UNAVAILABLE and reply.status != 401:
                    was_taken = True
                    return await self._pass_on(reply, endpoint)
        except ConnectionResetError:  # aiohttp's own is a ClientError too, but is no replica's fault
            raise
        except _Moved:
            return False
        except (aiohttp.ClientError, AgentError, msgspec.DecodeError):
            pass

        if not was_taken:
            self._refusals += 1
            endpoint.eject(status)
        elif self._writer and self._writer.partial.length >= tokens_before + CHECKPOINT_TOKENS:
            # While it makes progress, a response may outlive any number of replicas.
            self._refusals = self._losses = 0
        else:
            self._losses += 1
        return False

    def _fit_to_engine(self, status: AgentStatus) -> None:
        """Takes in the limits and defaults of the engine that is to begin the response."""
        self._call.size.check_against(status.max_model_len)
        if self._writer is None:
            return
        asked = self._writer.partial.request
        asked.take_defaults(status.request_defaults)
        # Routed experts come only with a whole response, and from the engine that made all of it.
        if status.returns_experts or asked.is_penalized_by(status.request_defaults):
            self._writer = None

    async def _next_request(self, endpoint: Endpoint) -> tuple[str, bytes]:
        """Returns the path and body that ask a replica for whatever is still missing."""
        if self._writer is None:
            return self._call.path, self._call.body
        return await self._writer.partial.next_request(ReplicaTokenizer(self._upstream.agents, endpoint.url))

    async def _pass_on(self, reply: Response, endpoint: Endpoint) -> AgentReply | bool:
        """Takes a replica's response. Raises ClientError if another replica must take over."""
        if not reply.is_stream:
            body = await reply.read()
            if not (self._writer and self._writer.partial.has_begun):
                return AgentReply(reply.status, passed_headers(reply.headers), body)
            kind = http.PAUSED if reply.headers.get(_REFUSAL) == http.PAUSED else http.UNAVAILABLE
            raise RequestFailed(503, kind, f"The answer could not be continued: {http.message_of(body)}")
        if self._writer is None:
            await relay_events(reply, self._sink)
            return True
        try:
            if whole := await self._follow_stream(reply, self._writer, endpoint):
                return whole
        except Failed as error:
            if error.failure.code < 500:
                raise RequestFailed(error.failure.code, error.failure.type, str(error)) from None
        if not self._writer.partial.is_finished:
            raise aiohttp.ClientPayloadError("The stream ended with no last chunk.")
        return True

    async def _follow_stream(
        self, reply: Response, writer: ResponseWriter, endpoint: Endpoint
    ) -> AgentReply | None:
        """Gives the writer each chunk. Returns the whole response, if it has come complete and unread."""
        may_move_at = writer.sampled + CHECKPOINT_TOKENS

        def consider_moving() -> None:
            nonlocal may_move_at
            if (sampled := writer.sampled) >= may_move_at:
                may_move_at = sampled + CHECKPOINT_TOKENS
                self._move_if_worth_it(writer, endpoint)

        def take_at_once(events: bytes) -> bool:
            is_taken = writer.take_at_once(events)
            consider_moving()
            return is_taken

        try:
            while events := await reply.read_events(take_at_once):
                await writer.take(events)
                consider_moving()
        except Exception:
            # This is no `finally`. The unread chunks may hold an engine's error, which would hide a
            # cancellation, and the request would then be tried again for a caller that has left.
            writer.catch_up()
            raise
        whole = writer.join_unread()
        writer.catch_up()
        return whole

    def _move_if_worth_it(self, writer: ResponseWriter, endpoint: Endpoint) -> None:
        """Raises _Moved if routing has an idle replica for the rest. A move would change a seeded sample."""
        partial, should_move = writer.partial, self._upstream.dispatcher.should_move
        if partial.request.is_seeded:
            return
        if should_move(self._ticket, endpoint, sampled=writer.sampled, budget=partial.request.budget):
            writer.catch_up()
            if partial.can_continue and not partial.has_all_tokens:
                raise _Moved

    def _prepare_next_attempt(self) -> None:
        """Gets ready to go on with the response, or else to begin it again."""
        partial = self._writer.partial if self._writer else None
        if partial and partial.can_continue:
            if (version := partial.last_version) and not self._ticket.constraint.exact:
                self._ticket.constraint = VersionConstraint(version)  # a trajectory's versions never go back
        elif self._sink.is_open:
            raise RequestFailed(502, "ReplicaLost", http.REPLICA_LOST)
        elif partial and partial.has_begun:
            self._writer = ResponseWriter(partial.request, self._sink, self._upstream.fleet)
