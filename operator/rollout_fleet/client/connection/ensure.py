"""Creates a fleet from its manifest, or shares one that already runs under the manifest's name."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollout_fleet.api.engine import EngineSpec
from rollout_fleet.api.meta import Manifest
from rollout_fleet.api.rollout_replica import RolloutReplica, RolloutReplicaSpec
from rollout_fleet.client.connection.kubernetes_api import KubernetesFleetApi
from rollout_fleet.client.connection.readiness import is_ready
from rollout_fleet.client.errors import FleetError

_ENGINE_FIELDS = ("revision", "dtype", "logprobsMode")
"""The fields of `spec.engine` that decide what a fleet samples, and what its logprobs mean."""


async def ensure_fleet(
    api: KubernetesFleetApi, wanted: Manifest, companions: Sequence[Manifest], timeout: float | None
) -> None:
    """Returns once a fleet like `wanted` is ready. `companions` are the other objects of its file."""
    await api.create_if_absent(wanted, companions)
    _check_shareable(await api.read(), wanted["spec"])
    await api.until(is_ready, timeout)


def _check_shareable(fleet: RolloutReplica, wanted: Mapping[str, Any]) -> None:
    """Raises if the fleet would give other results than one made from the spec `wanted`."""
    name, spec = fleet.metadata.name, fleet.spec
    if spec.model != wanted["model"]:
        raise FleetError(
            f"Fleet {name} already runs {spec.model}, not {wanted['model']}. Choose another name."
        )
    differences = [
        f"spec.{field} is {has or 'unset'}, not {wants or 'unset'}"
        for field, has, wants in _compared_fields(spec, wanted)
        if has != wants
    ]
    if differences:
        raise FleetError(
            f"Fleet {name} already runs, but its {', and '.join(differences)}. "
            "Choose another name, or change the fleet with kubectl."
        )


def _compared_fields(
    spec: RolloutReplicaSpec, wanted: Mapping[str, Any]
) -> Iterator[tuple[str, object, object]]:
    """Yields the path of each field that must match, with the running value and the wanted one.

    A manifest that names no store may share a fleet that has one, since the weights arrive either way.
    """
    running_engine = spec.engine.model_dump(by_alias=True)
    default_engine = EngineSpec().model_dump(by_alias=True)
    wanted_engine = wanted.get("engine") or {}
    for field in _ENGINE_FIELDS:
        yield f"engine.{field}", running_engine[field], wanted_engine.get(field) or default_engine[field]

    if wanted_store := wanted.get("weightStore"):
        store = spec.weight_store
        yield "weightStore.uri", store and store.uri.rstrip("/"), str(wanted_store.get("uri")).rstrip("/")
        yield "weightStore.claimName", store and store.claim_name, wanted_store.get("claimName")
