"""What the gateway asks of a replica's tokenizer when it continues an answer there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import aiohttp
import msgspec

from rollout_fleet.protocol.http import DETOKENIZE_PATH, TOKENIZE_PATH


class _Reply(msgspec.Struct):
    prompt: str = ""
    max_model_len: int = 0


@dataclass(frozen=True)
class Lookups:
    session: aiohttp.ClientSession
    url: str
    headers: Mapping[str, str]

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return (await self._ask(DETOKENIZE_PATH, {"tokens": tokens})).prompt

    async def max_model_len(self) -> int:
        return (await self._ask(TOKENIZE_PATH, {"prompt": " "})).max_model_len

    async def _ask(self, path: str, body: Mapping[str, object]) -> _Reply:
        async with self.session.post(
            self.url + path, json=body, headers=self.headers, raise_for_status=True
        ) as reply:
            return msgspec.json.decode(await reply.read(), type=_Reply)
