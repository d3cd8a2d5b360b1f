"""Changes the shape of vLLM's stream chunks. They are plain JSON, so that unknown fields pass through."""

import time
from collections.abc import Iterable
from typing import Any

import msgspec

from rollout_fleet.gateway.order import Order
from rollout_fleet.protocol.http import TOKENS_PATH

Chunk = dict[str, Any]

_JOINED = ("text", "token_ids", "sampling_mask")


def joined_spans(earlier: list[Chunk], later: list[Chunk] | None, shift: int) -> list[Chunk] | None:
    if later is None:
        return None
    spans = list(earlier)
    for span in later:
        moved = span | {"start": span["start"] + shift, "end": span["end"] + shift}
        if spans and all(spans[-1].get(part) == span.get(part) for part in ("epoch", "version")):
            moved["start"] = spans.pop()["start"]
        spans.append(moved)
    return spans


def as_chat_choice(choice: Chunk, top: int) -> Chunk:
    """Of a completion's chunk."""

    def entry(token: str, logprob: float) -> Chunk:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode(errors="replace"))}

    def likeliest(others: dict[str, float] | None) -> list[Chunk]:
        return [entry(*pair) for pair in sorted((others or {}).items(), key=lambda pair: -pair[1])[:top]]

    choice["delta"] = {"content": choice.pop("text")}
    if given := choice.get("logprobs"):
        rows = zip(given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True)
        content = [
            entry(token, logprob) | {"top_logprobs": likeliest(others)} for token, logprob, others in rows
        ]
        choice["logprobs"] = {"content": content}
    return choice


def whole_reply(order: Order, events: Iterable[bytes], model: str) -> bytes:
    """What the engine would have answered if it had not been asked to stream."""
    reply: Chunk = {"model": model, "created": int(time.time())}  # not every route streams these
    whole: Chunk = {}
    for chunk in map(msgspec.json.decode, events):
        for choice in chunk.pop("choices"):
            _extend(whole, choice)
        reply |= {name: value for name, value in chunk.items() if value is not None}
    if not order.wants_token_ids:
        for holder in (reply, whole):
            holder["prompt_token_ids"] = None
        if order.path != TOKENS_PATH:
            whole["token_ids"] = None
    return msgspec.json.encode(reply | {"choices": [whole]})


def _extend(whole: Chunk, choice: Chunk) -> None:
    for name, value in choice.items():
        if whole.get(name) is None:
            whole[name] = value
        elif name == "logprobs":
            for part, items in (value or {}).items():
                whole[name][part] += items or []
        elif value is not None:
            whole[name] = whole[name] + value if name in _JOINED else value
