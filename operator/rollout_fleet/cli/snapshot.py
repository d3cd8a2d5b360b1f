"""Takes snapshots of a fleet: what the control plane says of it, and its gateway of each replica."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec

from rollout_fleet.api.meta import Model
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import WeightSync
from rollout_fleet.cli.diagnosis import diagnose
from rollout_fleet.cli.output import one_line
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.connection.gateway import GatewayClient
from rollout_fleet.client.errors import FleetError, Unavailable
from rollout_fleet.protocol.stats import REPLICA_STATS_PATH, Load, ReplicaStats
from rollout_fleet.runtime import clock

_RECENT_SYNCS = 10
_GATEWAY_SECONDS = 15
_API_SECONDS = 10
_MAX_CACHE_AGE = 60
"""How old a gateway's cached load may be. A clock that has gone back further is that of another node."""


class ReplicaRow(Model):
    """One replica, as `watch` shows it."""

    name: str
    state: str
    version: WeightVersion | None = None
    slots: int = 0
    running: int | None = None
    held: int | None = None
    cache_usage: float | None = None
    tokens_per_second: float | None = None
    """The rate since the previous snapshot."""


class Snapshot(Model):
    """A fleet at one moment. This is what `watch -o json` prints."""

    time: datetime
    fleet: RolloutReplica
    syncs: list[WeightSync]
    """The latest syncs and any that are still open, with the oldest first."""
    diagnosis: list[str]
    replicas: Sequence[ReplicaRow] = ()


async def read_snapshot(api: FleetApi) -> Snapshot:
    """Returns a snapshot without replicas, which needs only the control plane."""
    fleet = await api.read()
    syncs = sorted(await api.syncs(), key=lambda sync: sync.metadata.creation_timestamp)
    older, latest = syncs[:-_RECENT_SYNCS], syncs[-_RECENT_SYNCS:]
    shown = [sync for sync in older if not sync.finished] + latest
    now = clock.now()
    return Snapshot(time=now, fleet=fleet, syncs=shown, diagnosis=diagnose(fleet, shown, now))


class Watcher:
    """Takes one snapshot after another. After the first, an outage becomes a note in the diagnosis."""

    def __init__(self, api: FleetApi, gateway: GatewayClient) -> None:
        self._api = api
        self._gateway = gateway
        self._last: Snapshot | None = None
        self._rates = TokenRates()

    async def take_snapshot(self) -> Snapshot:
        snapshot = await self._read_control_plane()
        try:
            async with asyncio.timeout(_GATEWAY_SECONDS):
                answer = await self._gateway.call("GET", REPLICA_STATS_PATH)
            replica_stats = msgspec.json.decode(answer, type=list[ReplicaStats])
        except (FleetError, TimeoutError, msgspec.DecodeError) as error:
            note = f"The replicas cannot be shown. {one_line(error) or 'The gateway does not answer.'}"
            return snapshot.model_copy(update={"diagnosis": [*snapshot.diagnosis, note]})
        rates = self._rates.update({each.name: each.load for each in replica_stats if each.load})
        rows = {each.name: _build_row(each, rates.get(each.name)) for each in replica_stats}
        return snapshot.model_copy(update={"replicas": _with_absent(snapshot.fleet, rows)})

    async def _read_control_plane(self) -> Snapshot:
        try:
            async with asyncio.timeout(_API_SECONDS if self._last else None):
                self._last = await read_snapshot(self._api)
        except (Unavailable, TimeoutError) as error:
            if self._last is None:
                raise
            why = str(error) or "The API server does not answer."
            note = f"The fleet and its syncs are shown as of {self._last.time.astimezone():%X}. {why}"
            return self._last.model_copy(update={"diagnosis": [note], "time": clock.now()})
        return self._last


class TokenRates:
    """Works out each replica's tokens per second from its successive counts."""

    def __init__(self) -> None:
        self._loads: dict[str, Load] = {}
        self._rates: dict[str, float] = {}

    def update(self, loads: Mapping[str, Load]) -> dict[str, float]:
        """Returns the rates by replica. One has none at first, nor just after its engine has restarted."""
        kept = dict(loads)
        rates: dict[str, float] = {}
        for name, now in loads.items():
            before = self._loads.get(name)
            if before is None or before.tokens is None or now.tokens is None:
                continue
            if before.clock - _MAX_CACHE_AGE < now.clock <= before.clock:
                # A gateway caches the load for a while, and another gateway may have an older one.
                kept[name] = before
                if name in self._rates:
                    rates[name] = self._rates[name]
            elif now.clock > before.clock and now.tokens >= before.tokens:
                rates[name] = (now.tokens - before.tokens) / (now.clock - before.clock)
        self._loads, self._rates = kept, rates
        return rates


def _build_row(replica_stats: ReplicaStats, rate: float | None) -> ReplicaRow:
    load = replica_stats.load
    return ReplicaRow(
        name=replica_stats.name,
        state=replica_stats.state,
        version=replica_stats.version,
        slots=replica_stats.slots,
        running=load.running if load else None,
        held=load.held if load else None,
        cache_usage=load.cache_usage if load else None,
        tokens_per_second=None if rate is None else round(rate, 1),
    )


def _with_absent(fleet: RolloutReplica, rows: Mapping[str, ReplicaRow]) -> list[ReplicaRow]:
    """Returns the rows in order, with one for each replica that the gateway does not know of."""
    leaders = range(0, fleet.spec.pods, fleet.spec.parallelism.nodes)
    names = [f"{fleet.metadata.name}-{index}" for index in leaders]
    absent = [ReplicaRow(name=name, state="Unreachable") for name in names if name not in rows]
    return sorted([*rows.values(), *absent], key=lambda row: (len(row.name), row.name))
