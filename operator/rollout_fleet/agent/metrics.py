"""The agent's own Prometheus metrics. Gauges are read at a scrape, so a request or a token costs nothing."""

from collections.abc import Callable

from prometheus_client import Counter, Gauge, Histogram, Summary

from rollout_fleet.agent.admission.gate import Gate
from rollout_fleet.agent.state.machine import ReplicaState
from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.api.weight_sync import ApplyMethod
from rollout_fleet.protocol.replica import SwapRecord
from rollout_fleet.runtime.http.exposition import SECONDS_BUCKETS, SWAP_STEPS, build_registry, version_lag

_PREFIX = "rollout_fleet_replica_"


class AgentMetrics:
    def __init__(self, read_state: Callable[[], ReplicaState], gate: Gate) -> None:
        self.registry = registry = build_registry()
        self.engine_restarts = Counter(
            _PREFIX + "engine_restarts", "Engines that ended, or that the agent ended.", registry=registry
        )
        self._swaps = Counter(
            _PREFIX + "swaps", "Swaps that wrote weights, by how.", ["method"], registry=registry
        )
        self._steps = Summary(
            _PREFIX + "swap_step_seconds", "The time in each step of a swap.", ["step"], registry=registry
        )
        self._pause = Histogram(
            _PREFIX + "pause_seconds",
            "The time for which a swap kept the engine from decoding.",
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self._bytes = Counter(
            _PREFIX + "weight_bytes", "Bytes fetched for swaps, by source.", ["source"], registry=registry
        )
        # Each series exists from the start, so that a rate over it includes the first swap.
        for method in ApplyMethod:
            self._swaps.labels(method)
        for step in SWAP_STEPS:
            self._steps.labels(step)
        for source in ("store", "peer"):
            self._bytes.labels(source)
        self._add_gauges(read_state, gate)

    def count_swap(self, record: SwapRecord) -> None:
        if record.method:
            self._swaps.labels(record.method).inc()
        for step, seconds in record.step_seconds.items():
            self._steps.labels(step).observe(seconds)
        self._pause.observe(record.pause_seconds)
        self._bytes.labels("store").inc(record.bytes)
        self._bytes.labels("peer").inc(record.peer_bytes)

    def _add_gauges(self, read_state: Callable[[], ReplicaState], gate: Gate) -> None:
        def served() -> WeightVersion:
            proven = read_state().proven
            return proven.version if proven else BASE_VERSION

        def add(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(_PREFIX + name, meaning, registry=self.registry).set_function(read)

        add("in_rotation", "1 while gateways may send it requests.", lambda: read_state().in_rotation)
        add("epoch", "The epoch of the newest version that it has proven.", lambda: served().epoch)
        add("version", "The newest version that it has proven.", lambda: served().version)
        add(
            "version_lag",
            "By how many versions it is behind the target.",
            lambda: version_lag(served(), read_state().agent_spec.target.version),
        )
        add("running_requests", "Requests that the engine has.", lambda: gate.running)
        add("held_requests", "Requests that wait at the gate.", lambda: gate.waiting)
