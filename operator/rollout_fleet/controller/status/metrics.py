"""The operator's Prometheus metrics. A fleet has the same series at any size, and they go when it goes."""

from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, Summary
from prometheus_client.registry import Collector

from rollout_fleet.api.rollout_replica import ObservedState, RolloutReplica, RolloutReplicaStatus
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync, WeightSyncStatus
from rollout_fleet.controller.plan.views import Resources
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.http import exposition

_PREFIX = "rollout_fleet_"


class FleetMetrics:
    """The metrics of one fleet."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._fleet: RolloutReplica | None = None
        self._oldest_sync_created: float | None = None
        self._reconciles = Summary(
            _PREFIX + "reconcile_seconds", "The time of a reconcile of the fleet.", registry=registry
        )
        self._errors = Counter(_PREFIX + "reconcile_errors", "Reconciles that failed.", registry=registry)
        self._syncs = Counter(_PREFIX + "syncs", "Syncs that have finished.", ["phase"], registry=registry)
        self._bytes = Counter(
            _PREFIX + "sync_bytes", "Bytes that all replicas fetched.", ["source"], registry=registry
        )
        self._steps = Summary(
            _PREFIX + "sync_step_seconds",
            "The time in each step of a sync, on the replica where it took longest.",
            ["step"],
            registry=registry,
        )
        self._pause = self._histogram("sync_pause_seconds", "The longest pause of each sync.")
        self._duration = self._histogram("sync_seconds", "From the creation of a sync until it is complete.")
        # A series that starts at zero lets Prometheus see its first increase.
        for phase in SyncPhase:
            if phase.is_final:
                self._syncs.labels(phase)
        for source in ("store", "peer"):
            self._bytes.labels(source)
        for step in exposition.SWAP_STEPS:
            self._steps.labels(step)

    def count_reconcile(self, seen: Resources, seconds: float, *, succeeded: bool) -> None:
        created = (sync.metadata.creation_timestamp.timestamp() for sync in seen.open_syncs)
        self._fleet = seen.fleet
        self._oldest_sync_created = min(created, default=None)
        self._reconciles.observe(seconds)
        self._errors.inc(not succeeded)

    def count_finished_sync(self, sync: WeightSync, status: WeightSyncStatus, now: float) -> None:
        self._syncs.labels(status.phase).inc()
        self._bytes.labels("store").inc(status.bytes or 0)
        self._bytes.labels("peer").inc(status.peer_bytes or 0)
        for step, seconds in (status.step_seconds or {}).items():
            self._steps.labels(step).observe(seconds)
        if status.longest_pause_seconds is not None:
            self._pause.observe(status.longest_pause_seconds)
        if status.phase is SyncPhase.COMPLETE:
            self._duration.observe(max(0, now - sync.metadata.creation_timestamp.timestamp()))

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        age = 0 if self._oldest_sync_created is None else max(0, clock.time() - self._oldest_sync_created)
        yield from _gauge("open_sync_age_seconds", "The age of the oldest sync that has not finished.", age)
        if self._fleet:
            yield from _status_gauges(self._fleet.spec.replicas, self._fleet.status)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(_PREFIX + name, meaning, buckets=exposition.SECONDS_BUCKETS, registry=self._registry)


def _status_gauges(desired: int, status: RolloutReplicaStatus) -> Iterator[Metric]:
    yield from _gauge("ready", "1 while the condition Ready holds.", status.holds("Ready"))
    yield from _gauge("desired_replicas", "The fleet's spec.replicas.", desired)
    yield from _gauge("ready_replicas", "Replicas in rotation.", status.ready_replicas)
    yield from _gauge("updated_replicas", "Replicas made from the present spec.", status.updated_replicas)
    if target := status.target:
        lag = exposition.version_lag(status.current or target, target)
        yield from _gauge("target_epoch", "The epoch of the target.", target.epoch)
        yield from _gauge("target_version", "The newest version that a replica has proven.", target.version)
        yield from _gauge("version_lag", "How far the lowest version in rotation is behind the target.", lag)
    states = Gauge(_PREFIX + "state", "1 for the fleet's status.state.", ["state"], registry=None)
    for state in get_args(ObservedState):
        states.labels(state).set(state == status.state)
    yield from states.collect()


def _gauge(name: str, meaning: str, value: float) -> Iterable[Metric]:
    gauge = Gauge(_PREFIX + name, meaning, registry=None)
    gauge.set(value)
    return gauge.collect()


class _AllFleetMetrics(Collector):
    """Collects the metrics of all fleets, and adds the labels `namespace` and `fleet`."""

    def __init__(self) -> None:
        self._fleets: dict[tuple[str, str], FleetMetrics] = {}

    def of(self, namespace: str, fleet: str) -> FleetMetrics:
        if (namespace, fleet) not in self._fleets:
            self._fleets[namespace, fleet] = FleetMetrics()
        return self._fleets[namespace, fleet]

    def forget(self, namespace: str, fleet: str) -> None:
        self._fleets.pop((namespace, fleet), None)

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for (namespace, fleet), metrics in self._fleets.items():
            for own in metrics.collect():
                family = merged.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                for sample in own.samples:
                    labels = {"namespace": namespace, "fleet": fleet, **sample.labels}
                    family.add_sample(sample.name, labels, sample.value)
        return merged.values()


FLEET_METRICS = _AllFleetMetrics()
REGISTRY = exposition.build_registry()
REGISTRY.register(FLEET_METRICS)
