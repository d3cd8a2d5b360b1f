"""Decides whether `ensure` may share a fleet that already runs under the manifest's name."""

from collections.abc import Mapping
from typing import Any

from rollout_fleet.api.engine import EngineSpec
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.client.errors import FleetError

_ENGINE_FIELDS = ("revision", "dtype", "logprobsMode")
"""The fields of `spec.engine` that decide what a fleet samples, and what its logprobs mean."""


def check_shareable(fleet: RolloutReplica, wanted: Mapping[str, Any]) -> None:
    """Raises if the fleet would give other results than one made from the spec `wanted`.

    A manifest that names no store shares a fleet that has one, since the weights arrive either way.
    """
    name, spec = fleet.metadata.name, fleet.spec
    if spec.model != wanted["model"]:
        raise FleetError(
            f"Fleet {name} already runs {spec.model}, not {wanted['model']}. Choose another name."
        )
    engine, store = wanted.get("engine") or {}, wanted.get("weightStore") or {}
    running, defaults = spec.engine.model_dump(by_alias=True), EngineSpec().model_dump(by_alias=True)
    pairs = {f"engine.{each}": (running[each], engine.get(each) or defaults[each]) for each in _ENGINE_FIELDS}
    if store:
        own = spec.weight_store
        pairs["weightStore.uri"] = own and own.uri.rstrip("/"), str(store.get("uri")).rstrip("/")
        pairs["weightStore.claimName"] = own and own.claim_name, store.get("claimName")
    differences = [
        f"spec.{field} is {has or 'unset'}, not {wants or 'unset'}"
        for field, (has, wants) in pairs.items()
        if has != wants
    ]
    if differences:
        raise FleetError(
            f"Fleet {name} already runs, but its {', and '.join(differences)}. "
            "Choose another name, or change the fleet with kubectl."
        )
