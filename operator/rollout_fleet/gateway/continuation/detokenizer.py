"""Keeps the text whole where an answer broke off inside a character.

vLLM holds back the bytes of an unfinished character, so the lost replica never sent them. The next replica
finds them at the end of its prompt, and its first text is then not to be trusted.
"""

from collections.abc import Awaitable, Callable, Sequence

_Detokenize = Callable[[Sequence[int]], Awaitable[str]]

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_MAX_HELD_TOKENS = 64


class IncrementalDetokenizer:
    def __init__(self, tokens: list[int], sent: int, detokenize: _Detokenize) -> None:
        self._tokens = tokens
        self._sent: int | None = sent
        self._detokenize = detokenize

    @classmethod
    async def find(
        cls, tokens: list[int], sampled: int, detokenize: _Detokenize
    ) -> "IncrementalDetokenizer | None":
        """`tokens` ends with `sampled` tokens of the answer. None if they end on a whole character."""
        held, text = 0, await detokenize(tokens)
        while text.endswith(_UNFINISHED) and held < min(sampled, _MAX_HELD_TOKENS):
            held += 1
            text = await detokenize(tokens[:-held])
        return cls(tokens, len(text), detokenize) if held else None

    async def mend(self, text: str, tokens: Sequence[int]) -> str:
        """Takes each of the new replica's chunks in turn."""
        if self._sent is None:
            return text
        self._tokens += tokens
        if not text:
            return text
        sent, self._sent = self._sent, None
        # What the new replica wrote ends where the true text does, but it may begin with the whole prompt.
        return (await self._detokenize(self._tokens))[sent:].rstrip(_UNFINISHED)
