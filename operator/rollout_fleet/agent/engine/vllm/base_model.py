"""Serves `spec.model` without the adapter to a request that names it, as vLLM does."""

import re
from collections.abc import Container

import msgspec

from rollout_fleet.agent.engine.vllm.driver import Engine
from rollout_fleet.agent.engine.vllm.labels import engine_label, version_of
from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.protocol.http import MODELS_PATH

_SPANS = re.compile(rb'("weight_versions": ?)(\[[^\]]*\])')


class _Card(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Card]


class _Span(msgspec.Struct):
    version: str
    start: int
    end: int


class BaseModelName:
    """An engine lists the fleet's name first and then `spec.model`. Neither changes while the pod lives."""

    def __init__(self) -> None:
        self._names: list[str] | None = None

    async def matches(self, name: object, engine: Engine) -> bool:
        if self._names is None:
            async with engine.request("GET", MODELS_PATH, b"") as reply:
                reply.raise_for_status()
                fleet, *others = msgspec.json.decode(await reply.read(), type=_Listing).data
            self._names = [card.id for card in others if card != fleet]
        return name in self._names


def with_base_labels(reply: bytes, adapters: Container[WeightVersion]) -> bytes:
    """The engine labels every token with its version. Under an adapter, the weights are the base version."""

    def relabel(found: re.Match[bytes]) -> bytes:
        spans: list[_Span] = []
        for span in msgspec.json.decode(found[2], type=list[_Span]):
            if version_of(span.version) in adapters:
                span.version = engine_label(BASE_VERSION)
            if spans and spans[-1].version == span.version:
                span.start = spans.pop().start
            spans.append(span)
        return found[1] + msgspec.json.encode(spans)

    return _SPANS.sub(relabel, reply)
