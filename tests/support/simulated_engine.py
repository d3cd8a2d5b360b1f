"""A stand-in for vLLM with the plugin, for faults that the real one cannot be made to have.

Its tokens depend on its weights and on the weights that made the prompt's KV, so wrong weights and a stale
cache both show. `engine_contract.py` holds it to the real engine's behaviour.
"""

import asyncio
import json
import uuid
import zlib
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from rollout_fleet.protocol import engine as protocol
from tests.support.toy_weights import LAYOUT, load_staged, toy_tensors

BLOCK = 32
STEP_SECONDS = 0.002


def fingerprint(tensors):
    """Of the toy model's tensors. Another model has only those of its names."""
    return zlib.crc32(b"".join(tensors[name].tobytes() for name in sorted(LAYOUT.required & tensors.keys())))


def token_for(weights, context_weights, position):
    return zlib.crc32(f"{weights} {context_weights} {position}".encode()) % 50_000


def cold_tokens(seed, count):
    """What an engine that has only ever had the toy weights of `seed` generates."""
    weights = fingerprint(toy_tensors(seed))
    return [token_for(weights, weights, position) for position in range(count)]


def prompt_logprobs(weights, prompt):
    return [-token_for(weights, token, position) / 5000 for position, token in enumerate(prompt[1:])]


@dataclass(eq=False)
class _Sequence:
    key: tuple
    context_weights: int | None = None
    cached: int = 0
    aborted: bool = False
    tokens: list = field(default_factory=list)
    spans: list = field(default_factory=list)


class SimulatedEngine:
    def __init__(self, slots=4096, step_seconds=STEP_SECONDS, layout=LAYOUT):
        self.layout = msgspec.structs.replace(layout, slots=slots)
        self.step_seconds = step_seconds
        self._free_slots = asyncio.Semaphore(slots)
        self.loads = 0
        self.starts = 0
        self.audits = 0
        self.failed_resets = 0
        """How many resets to come answer `success: false`."""
        self.load_fault = None
        """What the next load does: `crash`, `error` or `mismatch`."""
        self.may_prepare = True
        self.may_load = asyncio.Event()
        self.may_load.set()
        self.on_call = lambda path: None
        self.withholds_answers = False
        self.arrivals_while_paused = 0
        self.sequences = set()
        self._transports = set()
        self.restart()

    def restart(self):
        for transport in self._transports:
            transport.abort()
        self.starts += 1
        self.identity = uuid.uuid4().hex
        self.weights, self.holds, self.label = fingerprint(toy_tensors(0)), protocol.BASE_DIGEST, "default"
        self.paused = False
        self.generated = 0
        self._cache = {}
        self._prepared = None

    def build_app(self):
        app = web.Application(middlewares=[self._identify])
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/collective_rpc", self._call_rank)
        app.router.add_route("*", "/{path:.*}", self._control)
        return app

    @web.middleware
    async def _identify(self, request, handler):
        if request.path == protocol.IDENTITY_PATH:
            return web.Response(text=self.identity)
        if request.headers.get(protocol.IDENTITY_HEADER) != self.identity:
            return web.Response(status=protocol.WRONG_ENGINE)
        self._transports.add(transport := request.transport)
        try:
            response = await handler(request)
            self.on_call(request.path)
            while self.withholds_answers:
                await asyncio.sleep(STEP_SECONDS)
            return response
        finally:
            self._transports.discard(transport)

    async def _control(self, request):
        match request.path:
            case "/pause" | "/resume":
                self.paused = request.path == "/pause"
            case "/abort_requests":
                for sequence in self.sequences:
                    sequence.aborted = True
            case "/update_weight_version":
                self.label = (await request.json())["new_version"]
            case "/reset_prefix_cache":
                return web.json_response(
                    {"success": self._reset(request.query["reset_running_requests"] == "true")}
                )
            case "/metrics":
                return web.Response(text=f'vllm:generation_tokens_total{{engine="0"}} {self.generated}.0\n')
            case protocol.EXIT_PATH:
                self.restart()
            case path if path != "/health":
                raise web.HTTPNotFound
        return web.json_response({})

    def _reset(self, recompute_running):
        if self.failed_resets or (self.sequences and not recompute_running):
            self.failed_resets = max(0, self.failed_resets - 1)
            return False
        self._cache.clear()
        for sequence in self.sequences:
            sequence.context_weights = None
        return True

    async def _call_rank(self, request):
        call = await request.json()
        call_id, *arguments = call["args"]
        outcome = {"layout": self.layout}
        if call["method"] == "fleet_prepare":
            outcome = self._prepare(*arguments)
        if call["method"] == "fleet_load":
            outcome = await asyncio.shield(self._load(*arguments))
        reply = protocol.RankReply(call_id, self.holds, **outcome)
        return web.Response(body=msgspec.json.encode({"results": [reply]}))

    def _prepare(self, job, digest, path):
        if not self.may_prepare:
            return {"preparing": True}
        self._prepared = digest
        self.audits += digest == self.holds
        has_drifted = digest == self.holds and self.weights != fingerprint(load_staged(path, LAYOUT.required))
        return {"mismatch": "parameter model.norm.weight differs from the checkpoint"} if has_drifted else {}

    async def _load(self, digest, path):
        self.loads += 1
        self.weights, self.holds, identity = -1, None, self.identity
        await self.may_load.wait()
        fault, self.load_fault = self.load_fault, None
        if fault == "crash" or identity != self.identity:
            raise web.HTTPInternalServerError(text="CUDA error: out of memory")
        if fault:
            return {fault: "parameter model.norm.weight differs from the checkpoint"}
        self.weights, self.holds = (
            fingerprint(load_staged(path, LAYOUT.required) if path else toy_tensors(0)),
            digest,
        )
        in_place, self._prepared = self._prepared == digest, None
        return {"in_place": in_place}

    async def _complete(self, request):
        body = await request.json()
        self.arrivals_while_paused += self.paused
        sequence = _Sequence((body.get("cache_salt"), tuple(body["prompt"])))
        stream = (
            web.StreamResponse(headers={"Content-Type": "text/event-stream"}) if body.get("stream") else None
        )
        self.sequences.add(sequence)
        try:
            if stream is not None:
                await stream.prepare(request)
            async with self._free_slots:
                while len(sequence.tokens) < body["max_tokens"] and not sequence.aborted:
                    await asyncio.sleep(self.step_seconds)
                    if not (self.paused or sequence.aborted):
                        self._decode(sequence)
                        if stream is not None:
                            await stream.write(_event({"choices": [{"token_ids": sequence.tokens[-1:]}]}))
        finally:
            self.sequences.discard(sequence)
        if stream is None:
            return web.json_response(_reply(body, sequence, sequence.tokens))
        await stream.write(_event(_reply(body, sequence, [])) + b"data: [DONE]\n\n")
        return stream

    def _decode(self, sequence):
        if sequence.context_weights is None:
            blocks = (len(sequence.key[1]) - 1) // BLOCK
            if not sequence.tokens and sequence.key in self._cache:
                sequence.cached = blocks * BLOCK
            sequence.context_weights = (
                self._cache.setdefault(sequence.key, self.weights) if blocks else self.weights
            )
        position = len(sequence.tokens)
        sequence.tokens.append(token_for(self.weights, sequence.context_weights, position))
        if not sequence.spans or sequence.spans[-1]["version"] != self.label:
            sequence.spans.append({"version": self.label, "start": position})
        sequence.spans[-1]["end"] = position + 1
        self.generated += 1


def _reply(body, sequence, tokens):
    choice = {
        "text": "",
        "finish_reason": "abort" if sequence.aborted else "length",
        "prompt_token_ids": body["prompt"],
        "token_ids": tokens,
        "logprobs": {"token_logprobs": [-token / 50_000 for token in tokens]},
        "weight_versions": sequence.spans if body.get("return_weight_versions") else None,
    }
    if body.get("prompt_logprobs") is not None:
        scored = zip(
            body["prompt"][1:], prompt_logprobs(sequence.context_weights, body["prompt"]), strict=True
        )
        choice["prompt_logprobs"] = [None, *({token: {"logprob": logprob}} for token, logprob in scored)]
    return {"choices": [choice], "usage": {"prompt_tokens_details": {"cached_tokens": sequence.cached}}}


def _event(chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()
