"""Changes the shape of vLLM's stream chunks. They are plain JSON, so that unknown fields pass through."""

from typing import Any

Chunk = dict[str, Any]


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
