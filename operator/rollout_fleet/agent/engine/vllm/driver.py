"""Drives one vLLM process over its HTTP API."""

import asyncio
import contextlib
import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec

from rollout_fleet.agent.engine.vllm.labels import engine_label
from rollout_fleet.api.rollout_replica import KV_CACHE
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import ApplyMethod
from rollout_fleet.protocol.engine import (
    EXIT_PATH,
    IDENTITY_HEADER,
    IDENTITY_PATH,
    WRONG_ENGINE,
    Layout,
    RankReply,
)
from rollout_fleet.protocol.http import ABORT_PATH, COMPLETIONS_PATH, RESET_CACHE_PATH, SERVER_INFO_PATH
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.runtime import randomness

log = logging.getLogger(__name__)

T = TypeVar("T")

_CALL_SECONDS = 120
"""The deadline of a call that moves no weights. It may have to wait for a long prefill step."""
_SURVEY_SECONDS = 1800
_SLEEP_SECONDS = 600
_HEALTH_INTERVAL = 0.5
_PROBE_TRIES = 12
_FIRST = -(2**31)
GENERATED_TOKENS = re.compile(rb"^vllm:generation_tokens_total[ {].*?(\S+)$", re.MULTILINE)


class EngineError(Exception):
    """A call failed or ran out of time. Nothing is known of the engine's state, so it must restart."""


class ProofFailed(Exception):
    """The engine works, but its parameters are not the weights that it was given."""


class ProbeFailed(ProofFailed):
    """The engine holds the weights, but they do not give the logprobs that their trainer expects."""


class Diverged(ProofFailed):
    """The engine holds the weights, but the logits that they give are not finite."""


class _Rejected(EngineError):
    """The engine found fault with the request itself."""


class _Logprob(msgspec.Struct):
    logprob: float | None


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _Results(msgspec.Struct):
    results: list[RankReply]


class _ServerInfo(msgspec.Struct):
    vllm_config: dict[str, Any]


class _Success(msgspec.Struct):
    success: bool


class Engine:
    """Bound to one process: once that has ended, every call fails, even if another has taken its port."""

    def __init__(self, session: aiohttp.ClientSession, url: str, identity: str, ranks: int) -> None:
        self._session = session
        self._url = url
        self._headers = {IDENTITY_HEADER: identity, "Content-Type": "application/json"}
        self.ranks = ranks

    @classmethod
    async def await_start(cls, session: aiohttp.ClientSession, url: str, ranks: int) -> "Engine":
        """Has no deadline, since a model may take any time to load."""
        while True:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(_CALL_SECONDS), session.get(url + IDENTITY_PATH) as response:
                    response.raise_for_status()
                    return cls(session, url, await response.text(), ranks)
            await asyncio.sleep(_HEALTH_INTERVAL)

    async def check_health(self) -> None:
        await self._call("GET", "/health")

    async def watch_health(self) -> None:
        """Raises EngineError when the process has ended."""
        while True:
            await self.check_health()
            await asyncio.sleep(_HEALTH_INTERVAL)

    def request(
        self, method: str, path: str, body: bytes
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.request(method, self._url + path, data=body or None, headers=self._headers)

    async def describe(self) -> tuple[Layout, str | None, bool]:
        """The checkpoint that the ranks expect, the digest that all hold, and whether they may be asleep."""
        replies = await self._on_all_ranks("describe", timeout=_SURVEY_SECONDS)
        layouts = [reply.layout for reply in replies if reply.layout]
        if len(commits := {str(layout.model_revision) for layout in layouts}) > 1:
            raise EngineError(f"The ranks loaded different commits of the model: {sorted(commits)}.")
        return Layout.of_all(layouts), _held_by_all(replies), any(reply.may_be_asleep for reply in replies)

    async def prepare(self, job: str, digest: str, path: Path | None) -> bool:
        """Has the ranks compare their parameters with these weights. Returns whether `job` is done."""
        replies = await self._on_all_ranks("prepare", job, digest, str(path), timeout=_CALL_SECONDS)
        for rank, reply in enumerate(replies):
            if reply.mismatch:
                raise EngineError(f"The live weights have drifted. On rank {rank}, {reply.mismatch}.")
        is_done = not any(reply.preparing for reply in replies)
        if is_done and (why := next((reply.unchecked for reply in replies if reply.unchecked), None)):
            log.warning("The live parameters could not be compared with %s: %s", path, why)
        return is_done

    async def load(self, digest: str, path: Path | None, timeout: float) -> ApplyMethod:
        """Returns once every rank has proven that it holds the weights."""
        replies = await self._prove("load", digest, str(path or ""), timeout=timeout)
        return ApplyMethod.IN_PLACE if all(reply.in_place for reply in replies) else ApplyMethod.RELOAD

    async def adapt(self, digest: str, path: Path | None, timeout: float, *, check_base: bool) -> ApplyMethod:
        """As `load`, for an adapter. Other weights than spec.model's are replaced, or else refused."""
        base = "check" if check_base else "restore"
        replies = await self._prove("adapt", digest, str(path), base, timeout=timeout)
        return ApplyMethod.ADAPTER if all(reply.adapter for reply in replies) else ApplyMethod.RELOAD

    async def join(self, init_info: object, timeout: float) -> str | None:
        """Joins a trainer's group. Returns why a rank would not, if one would not."""
        replies = await self._on_all_ranks("join", msgspec.json.encode(init_info).decode(), timeout=timeout)
        return next((reply.mismatch for reply in replies if reply.mismatch), None)

    async def receive(self, update_info: bytes, timeout: float) -> None:
        await self._on_all_ranks("receive", update_info.decode(), timeout=timeout)

    async def finish_receiving(self, digest: str, timeout: float) -> None:
        await self._prove("finish", digest, timeout=timeout)

    async def sleep(self, level: int) -> str | None:
        """Running requests stay, and lose their KV. Returns the digest that the ranks still hold."""
        replies = await self._on_all_ranks("rest", str(level), timeout=_CALL_SECONDS)
        query = {"level": str(level), "mode": "keep"}
        await self._call("POST", "/sleep", query=query, timeout=_SLEEP_SECONDS)
        return _held_by_all(replies)

    async def wake(self, tag: str) -> None:
        """Once the cache is awake too, the engine decodes without being resumed."""
        await self._call("POST", "/wake_up", query={"tags": tag}, timeout=_SLEEP_SECONDS)
        if tag == KV_CACHE:
            await self._on_all_ranks("rest", "0", timeout=_CALL_SECONDS)

    async def run_probe(self, probe: Probe, timeout: float) -> None:
        """It is answered once the engine decodes, and is sent again if it is aborted."""
        body = {"prompt": probe.token_ids, "max_tokens": 1, "prompt_logprobs": 0, "priority": _FIRST}
        for _ in range(_PROBE_TRIES):
            salted = body | {"cache_salt": randomness.token_hex(16)}
            try:
                answer = await self._call("POST", COMPLETIONS_PATH, body=salted, timeout=timeout)
            except EngineError as error:
                if isinstance(error, _Rejected) or isinstance(error.__cause__, TimeoutError):
                    raise ProbeFailed(str(error)) from error
                raise
            scores = _decode(answer, _Completion).choices[0].prompt_logprobs or []
            if len(scores) == len(probe.token_ids):
                pairs = zip(probe.token_ids[1:], scores[1:], strict=True)
                observed = (score[token].logprob if score else None for token, score in pairs)
                if fault := probe.judge([math.nan if each is None else each for each in observed]):
                    raise ProbeFailed(fault)
                return
        raise ProbeFailed("The engine gave no logprobs for the probe.")

    async def ask_for_a_token(self, prompt: Sequence[int] = (0,)) -> None:
        """It goes ahead of all other requests. What comes of it shows in `tokens_generated`."""
        body = {
            "prompt": [*prompt],
            "max_tokens": 1,
            "priority": _FIRST,
            "cache_salt": randomness.token_hex(16),
        }
        with contextlib.suppress(EngineError):
            await self._call("POST", COMPLETIONS_PATH, body=body)

    async def are_logits_finite(self, timeout: float) -> bool | None:
        """Tells of the first step since the last load. Returns None until there has been one."""
        replies = await self._on_all_ranks("check_logits", timeout=timeout)
        verdicts = [reply.finite_logits for reply in replies if reply.finite_logits is not None]
        return all(verdicts) if verdicts else None

    async def freeze(self) -> None:
        """Stops decoding. In this mode a request that is still on its way waits, and is not refused."""
        await self._call("POST", "/pause", query={"mode": "keep", "clear_cache": "false"})

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def abort_all(self) -> None:
        await self._call("POST", ABORT_PATH, body={})

    async def reset_cache(self, *, recompute_running: bool) -> bool:
        """Returns False if blocks are still held."""
        query = {"reset_running_requests": str(recompute_running).lower(), "reset_external": "true"}
        return _decode(await self._call("POST", RESET_CACHE_PATH, query=query), _Success).success

    async def reset_encoder_cache(self) -> None:
        """Drops what the model's encoders made of pictures and sound, and the scheduler's record of it."""
        await self._call("POST", "/reset_encoder_cache")

    async def zero_kv_cache(self) -> None:
        await self._on_all_ranks("zero_kv_cache", timeout=_CALL_SECONDS)

    async def label(self, version: WeightVersion) -> None:
        await self._call("POST", "/update_weight_version", body={"new_version": engine_label(version)})

    async def config(self) -> dict[str, Any]:
        answer = await self._call("GET", SERVER_INFO_PATH, query={"config_format": "json"})
        return _decode(answer, _ServerInfo).vllm_config

    async def tokens_generated(self) -> float:
        return sum(map(float, GENERATED_TOKENS.findall(await self._call("GET", "/metrics"))))

    async def end(self) -> bool:
        """Ends the process, for the kubelet to start another. Returns False if it is too stuck to end."""
        try:
            await self._call("POST", EXIT_PATH, timeout=5)
        except EngineError as error:
            return not isinstance(error.__cause__, TimeoutError)
        return False

    async def _prove(self, method: str, digest: str, *arguments: str, timeout: float) -> list[RankReply]:
        replies = await self._on_all_ranks(method, digest, *arguments, timeout=timeout)
        for rank, reply in enumerate(replies):
            if reply.holds != digest:
                raise ProofFailed(f"On rank {rank}, {reply.mismatch}.")
        return replies

    async def _on_all_ranks(self, method: str, *arguments: str, timeout: float) -> list[RankReply]:
        call_id = randomness.token_hex(16)
        body = {"method": "fleet_call", "args": [call_id, method, *arguments]}
        replies = _decode(
            await self._call("POST", "/collective_rpc", body=body, timeout=timeout), _Results
        ).results
        if [reply.call_id for reply in replies] != [call_id] * self.ranks:
            raise EngineError(
                f"The call {method} did not get one answer from each of the {self.ranks} ranks."
            )
        for rank, reply in enumerate(replies):
            if reply.error:
                raise EngineError(f"The call {method} failed on rank {rank}: {reply.error}")
        return replies

    async def _call(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
        timeout: float = _CALL_SECONDS,
    ) -> bytes:
        call = self._session.request(method, self._url + path, params=query, json=body, headers=self._headers)
        try:
            async with asyncio.timeout(timeout), call as response:
                answer = await response.read()
        except TimeoutError as error:
            raise EngineError(f"The engine did not answer {path} in {timeout:g} s.") from error
        except aiohttp.ClientError as error:
            raise EngineError(f"The engine stopped: {error}") from error
        if response.status == WRONG_ENGINE:
            raise EngineError("The engine restarted.")
        if response.status != 200:
            detail = answer[:300].decode(errors="replace")
            kind = _Rejected if response.status == 400 else EngineError
            raise kind(f"The engine answered {path} with {response.status}: {detail}")
        return answer


def _held_by_all(replies: list[RankReply]) -> str | None:
    held = {reply.holds for reply in replies}
    return held.pop() if len(held) == 1 else None


def _decode(answer: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise EngineError(f"The engine gave an answer that this agent cannot read: {error}") from error
