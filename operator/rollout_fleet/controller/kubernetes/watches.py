"""Watches the cluster with kopf: indexes that mirror it, and handlers that only wake a fleet's worker.

kopf calls no handler before every index is filled, so a worker never acts on half a picture. There are no
timers, daemons or change handlers, since those would put finalizers and annotations on users' objects.
"""

from collections.abc import Callable
from typing import Any

import kopf

from rollout_fleet.api.meta import FLEET_LABEL
from rollout_fleet.controller.kubernetes.cache import READERS, WatchCache
from rollout_fleet.controller.kubernetes.liveness import WatchChecker
from rollout_fleet.controller.workers import FleetKey
from rollout_fleet.kube import kinds

OnChange = Callable[[FleetKey, WatchCache], None]

SELECTORS = {
    kind: "" if kind in (kinds.ROLLOUT_REPLICA, kinds.WEIGHT_SYNC) else FLEET_LABEL for kind in READERS
}
"""The label selector by which each kind is watched."""


async def watch_cluster(
    on_change: OnChange, checker: WatchChecker, namespace: str | None, watch_seconds: int
) -> None:
    """Calls `on_change` with the fleet of each object that changes, until a signal or a cancellation.

    Without `namespace` it watches them all.
    """
    registry = kopf.OperatorRegistry()
    for kind in READERS:
        _register_handlers(registry, kind, on_change, checker)

    @kopf.on.login(registry=registry)
    def log_in(**context: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_kubeconfig(**context) or kopf.login_with_service_account(**context)

    await kopf.operator(
        registry=registry,
        settings=_build_settings(watch_seconds),
        standalone=True,
        clusterwide=namespace is None,
        namespaces=[namespace] if namespace else [],
    )


def _register_handlers(
    registry: kopf.OperatorRegistry, kind: kinds.Kind, on_change: OnChange, checker: WatchChecker
) -> None:
    @kopf.index(kind.api_version, kind.plural, id=kind.plural, registry=registry)
    async def index(body: kopf.Body, **_: Any) -> dict[FleetKey, object]:
        return {_fleet_of(kind, body): READERS[kind](dict(body))}

    @kopf.on.event(kind.api_version, kind.plural, id=f"wake-{kind.plural}", registry=registry)
    async def wake(body: kopf.Body, event: kopf.RawEvent, **context: Any) -> None:
        key, metadata = _fleet_of(kind, body), body["metadata"]
        checker.note(
            kind, metadata["uid"], metadata["resourceVersion"], is_deleted=event["type"] == "DELETED"
        )
        on_change(key, WatchCache(key, {each: context[each.plural] for each in READERS}))


def _fleet_of(kind: kinds.Kind, body: kopf.Body) -> FleetKey:
    metadata = body["metadata"]
    if kind is kinds.ROLLOUT_REPLICA:
        return metadata["namespace"], metadata["name"]
    if kind is kinds.WEIGHT_SYNC:
        return metadata["namespace"], body["spec"]["rolloutReplicaRef"]["name"]
    return metadata["namespace"], metadata.get("labels", {}).get(FLEET_LABEL, "")


def _build_settings(watch_seconds: int) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.scanning.disabled = True  # It would need rights on namespaces and CRDs.
    # The API server ends each watch after this time, so a watch that outlasts it has gone silent.
    settings.watching.server_timeout = watch_seconds
    settings.watching.client_timeout = watch_seconds * 4 / 3
    settings.watching.connect_timeout = 10
    for kind, labels in SELECTORS.items():
        if labels:
            settings.watching.label_selectors[kind.api_version, kind.plural] = labels
    return settings


class _NoDiffs(kopf.DiffBaseStorage):
    """Keeps kopf from working out what has changed, which no handler asks, at three copies for each event."""

    def build(self, **_: Any) -> Any:
        return None

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None
