"""The requests that the agent itself sends to vLLM, to see what the weights compute."""

import math
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from rollout_fleet.agent.engine.errors import EngineError, ProbeFailed
from rollout_fleet.agent.engine.vllm.api import CallRejected, CallTimedOut, VllmApi, decode
from rollout_fleet.protocol.http import COMPLETIONS_PATH
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.runtime import randomness

_PROBE_ATTEMPTS = 12
"""A probe that is aborted along with callers' requests comes back with no logprobs, and is sent again."""
_TOP_PRIORITY = -(2**31)


class _Logprob(msgspec.Struct):
    logprob: float | None


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


async def run_probe(api: VllmApi, probe: Probe, timeout: float) -> None:
    for _ in range(_PROBE_ATTEMPTS):
        try:
            logprobs = await _score(api, probe.token_ids, timeout)
        except (CallRejected, CallTimedOut) as error:
            raise ProbeFailed(str(error)) from error
        if logprobs is None:
            continue
        if fault := probe.judge(logprobs):
            raise ProbeFailed(fault)
        return
    raise ProbeFailed("The engine gave no logprobs for the probe.")


async def ask_for_a_token(api: VllmApi, prompt: Sequence[int]) -> None:
    with suppress(EngineError):
        await api.call("POST", COMPLETIONS_PATH, body=_one_token_request(prompt))


async def _score(api: VllmApi, token_ids: Sequence[int], timeout: float) -> list[float] | None:
    """Returns the logprob of each token after the first, or None if the request was aborted."""
    body = _one_token_request(token_ids) | {"prompt_logprobs": 0}
    answer = await api.call("POST", COMPLETIONS_PATH, body=body, timeout=timeout)
    positions = decode(answer, _Completion).choices[0].prompt_logprobs or []
    if len(positions) != len(token_ids):
        return None

    logprobs = []
    for token_id, candidates in zip(token_ids[1:], positions[1:], strict=True):
        logprob = candidates[token_id].logprob if candidates else None
        logprobs.append(math.nan if logprob is None else logprob)  # JSON has null in place of NaN
    return logprobs


def _one_token_request(prompt: Sequence[int]) -> dict[str, object]:
    """Returns a request that goes ahead of all others, and whose fresh salt lets it read no cached KV."""
    return {
        "prompt": list(prompt),
        "max_tokens": 1,
        "priority": _TOP_PRIORITY,
        "cache_salt": randomness.token_hex(16),
    }
