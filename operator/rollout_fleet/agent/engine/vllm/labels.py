"""Turns the engine's one opaque label into the `version` and `epoch` of a reply's `weight_versions`.

The engine stamps each decoding step itself, so a delayed reply cannot move a span. Replies are rewritten as
bytes, without parsing. Generated text cannot match, since inside a JSON string every quote is escaped.
"""

import re

from rollout_fleet.api.version import WeightVersion

_LABEL = re.compile(rb'"version": ?"fleet:(\d+):(\d+)"')
_FIRST_SPAN = re.compile(rb'"weight_versions": ?\[(?=\{"version": ?"(fleet:\d+:\d+)")')
_SCORED_TOKEN = re.compile(rb'\{"token_id": ?(\d+),')


def engine_label(version: WeightVersion) -> str:
    return f"fleet:{version.epoch}:{version.version}"


def version_of(label: str) -> WeightVersion:
    _, epoch, version = label.split(":")
    return WeightVersion(int(epoch), int(version))


def publish_labels(reply: bytes) -> bytes:
    return _LABEL.sub(rb'"version":"\2","epoch":\1', reply)


def has_other_label(reply: bytes, version: WeightVersion) -> bool:
    return any(WeightVersion(*map(int, label)) != version for label in _LABEL.findall(reply))


def with_context_label(reply: bytes, admitted: WeightVersion) -> bytes:
    """Under Keep, a request may read KV of a version that samples no token of it. An empty span says so."""
    label = engine_label(admitted).encode()
    empty = b'{"version":"%b","start":0,"end":0},' % label
    return _FIRST_SPAN.sub(lambda found: found[0] if found[1] == label else found[0] + empty, reply)


def with_token_names(reply: bytes) -> bytes:
    """Gives each logprob of the token-in, token-out route a `token` beside its `token_id`, for prime-rl."""
    return _SCORED_TOKEN.sub(lambda found: b'{"token":"token_id:%b",%b' % (found[1], found[0][1:]), reply)
