"""One answer, followed across every replica that works on it.

The first replica's events are passed on untouched. A later replica takes the tokens so far as its prompt, so
its events are rewritten to read as more of the same answer.
"""

from array import array

import msgspec

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.gateway.continuation.chunks import Chunk, as_chat_choice, joined_spans
from rollout_fleet.gateway.continuation.detokenizer import IncrementalDetokenizer
from rollout_fleet.gateway.continuation.lookups import Lookups
from rollout_fleet.gateway.continuation.request import GenerationRequest
from rollout_fleet.protocol.http import CHAT_PATH, TOKENS_PATH

_IDENTITY = ("id", "request_id", "object", "created", "model")


class Failure(msgspec.Struct):
    message: str = ""
    type: str = "InternalServerError"
    code: int = 500


class Failed(Exception):
    """The stream held an error event."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class _Choice(msgspec.Struct):
    text: str = ""
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None
    weight_versions: msgspec.Raw = msgspec.Raw(b"null")


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    prompt_token_ids: list[int] | None = None
    error: Failure | None = None


_read_event = msgspec.json.Decoder(_Event).decode


class PartialResponse:
    def __init__(self, order: GenerationRequest) -> None:
        self._order = order
        self._identity: Chunk = {}
        self._prompt = array("I")
        self._tokens = array("I")
        self._characters = 0
        self._labels = msgspec.Raw(b"null")
        self._has_usage = False
        self._earlier: tuple[int, int, list[Chunk]] | None = None
        """The tokens, characters and spans from before the present replica."""
        self._detokenizer: IncrementalDetokenizer | None = None
        self.is_finished = False

    @property
    def has_begun(self) -> bool:
        return bool(self._identity)

    @property
    def is_spent(self) -> bool:
        return self._order.budget is not None and len(self._tokens) >= self._order.budget

    @property
    def can_continue(self) -> bool:
        """Every token needs its label."""
        spans = self._spans()
        return bool(self._prompt and spans) and spans[-1]["end"] == len(self._tokens)

    @property
    def last_version(self) -> WeightVersion | None:
        spans = self._spans()
        return WeightVersion(spans[-1]["epoch"], int(spans[-1]["version"])) if spans else None

    async def next_request(self, lookups: Lookups) -> tuple[str, bytes]:
        if not self.has_begun:
            return self._order.path, self._order.first_request()
        self._earlier = len(self._tokens), self._characters, self._spans()
        if self._order.path != TOKENS_PATH:
            self._detokenizer = await IncrementalDetokenizer.find(
                [*self._prompt, *self._tokens], len(self._tokens), lookups.detokenize
            )
        if self._order.max_tokens is None:
            # With no cap of its own an answer may fill the context. The next request has to say how far.
            room = await lookups.max_model_len() - len(self._prompt)
            self._order.budget = min(room, self._order.budget or room)
        return self._order.next_request(self._prompt, self._tokens)

    @property
    def length(self) -> int:
        return len(self._tokens)

    async def take(self, data: bytes) -> bytes:
        """Returns the event as the caller is to see it. Raises DecodeError if it is no chunk of vLLM's."""
        try:
            event = _read_event(data)
            if event.error:
                raise Failed(event.error)
            if self._earlier:
                data = msgspec.json.encode(await self._rewritten(msgspec.json.decode(data), *self._earlier))
                event = _read_event(data)
            elif not self._identity:
                first = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
                self._identity = {name: first[name].copy() for name in _IDENTITY if name in first}
            self._note(event)
        except (UnicodeDecodeError, RecursionError, OverflowError) as error:
            raise msgspec.DecodeError(str(error)) from error
        return data

    def ending(self) -> list[bytes]:
        """The events that a replica owed when it was lost with no more tokens to make."""
        events: list[Chunk] = []
        if not self.is_finished:
            empty: Chunk = {CHAT_PATH: {"delta": {}}, TOKENS_PATH: {}}.get(self._order.path, {"text": ""})
            last = {"index": 0, "token_ids": [], "finish_reason": "length", "weight_versions": self._labels}
            events.append({"choices": [empty | last]})
        if not self._has_usage and (self._order.wants_usage or not self._order.streams):
            events.append({"choices": [], "usage": self._usage(len(self._tokens))})
        return [msgspec.json.encode(self._identity | event) for event in events]

    def _note(self, event: _Event) -> None:
        self._has_usage = not event.choices
        self._prompt.extend(event.prompt_token_ids or ())
        for choice in event.choices:
            self._prompt.extend(choice.prompt_token_ids or ())
            self._tokens.extend(choice.token_ids or ())
            self._characters += len(choice.text)
            if choice.token_ids:
                self._labels = choice.weight_versions.copy()
            self.is_finished = choice.finish_reason is not None

    async def _rewritten(self, chunk: Chunk, tokens: int, characters: int, spans: list[Chunk]) -> Chunk:
        chunk.pop("prompt_token_ids", None)
        if usage := chunk.get("usage"):
            chunk["usage"] = self._usage(tokens + usage["completion_tokens"])
        for place, choice in enumerate(chunk["choices"]):
            choice.pop("prompt_token_ids", None)
            choice["weight_versions"] = joined_spans(spans, choice.get("weight_versions"), tokens)
            if self._detokenizer:
                # The token that stops an answer is no part of its text.
                written = (choice.get("token_ids") or [])[
                    : -1 if choice.get("finish_reason") == "stop" else None
                ]
                choice["text"] = await self._detokenizer.mend(choice["text"], written)
            if offsets := (choice.get("logprobs") or {}).get("text_offset"):
                offsets[:] = [characters + offset for offset in offsets]
            if self._order.path == CHAT_PATH:
                chunk["choices"][place] = as_chat_choice(choice, self._order.top_logprobs)
        return chunk | self._identity

    def _usage(self, completion: int) -> Chunk:
        prompt = len(self._prompt)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _spans(self) -> list[Chunk]:
        return msgspec.json.decode(self._labels) or []
