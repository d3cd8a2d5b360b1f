"""Plain HTTP requests to a gateway's three generation routes."""

import pytest

from tests.support.generating import chunks_of
from tests.support.models.tiny_llama import TOLERANCE

CHAT = [{"role": "user", "content": "Héllo"}]

every_route = pytest.mark.parametrize(
    "path", ["/v1/completions", "/v1/chat/completions", "/inference/v1/generate"]
)


def build_body(path, tokens, **sampling):
    sampling = {"max_tokens": tokens, "ignore_eos": True} | sampling
    return {
        "/v1/completions": {"prompt": "Héllo", **sampling},
        "/v1/chat/completions": {"messages": CHAT, **sampling},
        "/inference/v1/generate": {"token_ids": [5, 6, 7], "sampling_params": sampling},
    }[path]


async def post(rig, path, body, **headers):
    async with rig.session.post(rig.gateway.url + path, json=body, headers=headers) as response:
        assert response.status == 200, await response.text()
        return await response.text()


def summary(stream):
    """Returns all that a caller can tell from a stream, however it was cut into chunks."""
    *chunks, usage = chunks_of(stream)
    assert "error" not in usage, usage
    choices = [chunk["choices"][0] for chunk in chunks]
    given = [choice.get("logprobs") or {} for choice in choices]
    logprobs = [value for each in given for value in each.get("token_logprobs") or ()]
    logprobs += [entry["logprob"] for each in given for entry in each.get("content") or ()]
    return {
        "tokens": [token for choice in choices for token in choice.get("token_ids") or ()],
        "text": "".join(each.get("text") or each.get("delta", {}).get("content") or "" for each in choices),
        "logprobs": pytest.approx(logprobs, abs=TOLERANCE),
        "ending": [
            (each["finish_reason"], each["weight_versions"]) for each in choices if each["finish_reason"]
        ],
        "usage": [usage["usage"][name] for name in ("prompt_tokens", "completion_tokens")],
        "answers": len({(chunk.get("id"), chunk.get("request_id"), chunk.get("object")) for chunk in chunks}),
    }


def streamed(path, tokens, **sampling):
    """Returns the body of a request for a stream with logprobs and usage."""
    logprobs = {"logprobs": True, "top_logprobs": 2} if "chat" in path else {"logprobs": 2}
    return build_body(path, tokens, **logprobs, **sampling) | {
        "stream": True,
        "stream_options": {"include_usage": True},
    }
