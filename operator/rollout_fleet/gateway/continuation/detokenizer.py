"""Keeps the text whole where a response broke off inside a character.

vLLM holds back the bytes of an unfinished character, so the lost replica never sent them. The next replica
finds them at the end of its prompt, and its first text is then not to be trusted.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from rollout_fleet.gateway.agent_client import AgentClient
from rollout_fleet.protocol.http import DETOKENIZE_PATH, TOKENIZE_PATH

_Detokenize = Callable[[Sequence[int]], Awaitable[str]]

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MAX_HELD_TOKENS = 64


class _TokenizerReply(msgspec.Struct):
    prompt: str = ""
    max_model_len: int = 0


@dataclass(frozen=True)
class ReplicaTokenizer:
    """The tokenizer of the replica that continues a response. A gateway has none of its own."""

    agents: AgentClient
    url: str

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return (await self._ask(DETOKENIZE_PATH, {"tokens": tokens})).prompt

    async def max_model_len(self) -> int:
        return (await self._ask(TOKENIZE_PATH, {"prompt": " "})).max_model_len

    async def _ask(self, path: str, fields: Mapping[str, object]) -> _TokenizerReply:
        reply = await self.agents.call("POST", self.url + path, msgspec.json.encode(fields))
        return reply.decode(_TokenizerReply)


class IncrementalDetokenizer:
    """Replaces the first text of a replica whose prompt ends inside a character."""

    def __init__(self, tokens: list[int], sent_characters: int, detokenize: _Detokenize) -> None:
        self._tokens = tokens
        self._sent_characters = sent_characters
        self._detokenize = detokenize
        self._is_done = False

    @classmethod
    async def if_needed(cls, tokens: list[int], sampled: int, detokenize: _Detokenize) -> Self | None:
        """Returns one unless `tokens` end on a whole character. The last `sampled` follow the prompt."""
        held = 0
        text = await detokenize(tokens)
        while text.endswith(_UNFINISHED) and held < min(sampled, _MAX_HELD_TOKENS):
            held += 1
            text = await detokenize(tokens[:-held])
        return cls(tokens, len(text), detokenize) if held else None

    async def correct(self, text: str, tokens: Sequence[int]) -> str:
        """Returns the text that the caller should get for the new replica's next chunk."""
        if self._is_done:
            return text
        self._tokens += tokens
        if not text:
            return text
        self._is_done = True
        # What the new replica wrote ends where the true text does, but it may begin with the whole prompt.
        whole_text = await self._detokenize(self._tokens)
        return whole_text[self._sent_characters :].rstrip(_UNFINISHED)
