"""Turns the engine's one opaque label into the `version` and `epoch` of a reply's `weight_versions`.

The engine stamps each decoding step itself, so a delayed reply cannot move a span. Replies are rewritten as
bytes, without parsing. Generated text cannot match, since inside a JSON string every quote is escaped.
"""

import re

from rollout_fleet.api.version import WeightVersion

_LABEL = re.compile(rb'"version": ?"fleet:(\d+):(\d+)"')


def engine_label(version: WeightVersion) -> str:
    return f"fleet:{version.epoch}:{version.version}"


def publish_labels(reply: bytes) -> bytes:
    return _LABEL.sub(rb'"version":"\2","epoch":\1', reply)
