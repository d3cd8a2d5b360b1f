"""The kopf side: indexes that mirror the cluster, and event handlers that only wake a fleet's worker.

kopf calls no handler before every index is filled, so a worker never acts on half a picture. There are no
timers, daemons or change handlers, since those would put finalizers and annotations on users' objects.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import kopf

from rollout_fleet.api.meta import FLEET_LABEL, Manifest
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import WeightSync
from rollout_fleet.controller.kubernetes.liveness import WatchChecker
from rollout_fleet.controller.kubernetes.pod_reader import read_pod
from rollout_fleet.controller.plan.views import ChildView, Observation
from rollout_fleet.controller.workers import FleetKey, Workers
from rollout_fleet.kube import kinds

_CHILDREN = (
    kinds.STATEFUL_SET,
    kinds.DEPLOYMENT,
    kinds.SERVICE,
    kinds.CONFIG_MAP,
    kinds.DISRUPTION_BUDGET,
    kinds.NETWORK_POLICY,
)
SELECTORS = {
    kinds.ROLLOUT_REPLICA: "",
    kinds.WEIGHT_SYNC: "",
    **dict.fromkeys((kinds.POD, *_CHILDREN), FLEET_LABEL),
}
"""The labels by which each kind is watched."""


class _NoDiffs(kopf.DiffBaseStorage):
    """No handler asks what changed, and kopf would copy each object three times at every event to tell."""

    def build(self, **_: Any) -> Any:
        return None

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def build_kopf_settings(watch_seconds: int) -> kopf.OperatorSettings:
    """The server ends each watch after that time. One that it does not end has gone silent."""
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.scanning.disabled = True  # it would need rights on namespaces and CRDs
    settings.watching.server_timeout = watch_seconds
    settings.watching.client_timeout = watch_seconds * 4 / 3
    settings.watching.connect_timeout = 10
    for kind, labels in SELECTORS.items():
        if labels:
            settings.watching.label_selectors[kind.api_version, kind.plural] = labels
    return settings


def build_registry(workers: Workers, watch_checker: WatchChecker) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    readers: dict[kinds.Kind, Callable[[Manifest], object]] = {
        kinds.ROLLOUT_REPLICA: RolloutReplica.model_validate,
        kinds.WEIGHT_SYNC: WeightSync.model_validate,
        kinds.POD: read_pod,
        **dict.fromkeys(_CHILDREN, _read_child),
    }
    for kind, read in readers.items():
        _watch(registry, workers, watch_checker, kind, read)

    @kopf.on.login(registry=registry)
    def log_in(**context: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_kubeconfig(**context) or kopf.login_with_service_account(**context)

    return registry


def _watch(
    registry: kopf.OperatorRegistry,
    workers: Workers,
    watch_checker: WatchChecker,
    kind: kinds.Kind,
    read: Callable[[Manifest], object],
) -> None:
    @kopf.index(kind.api_version, kind.plural, id=kind.plural, registry=registry)
    async def index(body: kopf.Body, **_: Any) -> dict[FleetKey, object]:
        return {_fleet_of(kind, body): read(dict(body))}

    @kopf.on.event(kind.api_version, kind.plural, id=f"wake-{kind.plural}", registry=registry)
    async def wake(body: kopf.Body, event: kopf.RawEvent, **context: Any) -> None:
        key, metadata = _fleet_of(kind, body), body["metadata"]
        watch_checker.note(
            kind, metadata["uid"], metadata["resourceVersion"], is_deleted=event["type"] == "DELETED"
        )
        indexes = {each.plural: context[each.plural] for each in SELECTORS}
        workers.wake(key, partial(_observe, key, indexes))


def _fleet_of(kind: kinds.Kind, body: kopf.Body) -> FleetKey:
    metadata = body["metadata"]
    if kind is kinds.ROLLOUT_REPLICA:
        return metadata["namespace"], metadata["name"]
    if kind is kinds.WEIGHT_SYNC:
        return metadata["namespace"], body["spec"]["rolloutReplicaRef"]["name"]
    return metadata["namespace"], metadata.get("labels", {}).get(FLEET_LABEL, "")


def _read_child(manifest: Manifest) -> tuple[str, ChildView]:
    return manifest["metadata"]["name"], ChildView.of(manifest)


def _observe(key: FleetKey, indexes: dict[str, Any]) -> Observation:
    def indexed(kind: kinds.Kind) -> list[Any]:
        return list(indexes[kind.plural].get(key, ()))

    fleets = indexed(kinds.ROLLOUT_REPLICA)
    return Observation(
        fleet=max(fleets, key=lambda fleet: fleet.metadata.creation_timestamp, default=None),
        syncs=indexed(kinds.WEIGHT_SYNC),
        pods=indexed(kinds.POD),
        children={(kind.name, name): view for kind in _CHILDREN for name, view in indexed(kind)},
    )
