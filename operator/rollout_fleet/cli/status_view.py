"""How `rollout-fleet status` shows a fleet."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync

RECENT_SYNCS = 10
_STYLES = {SyncPhase.COMPLETE: "green", SyncPhase.FAILED: "red", SyncPhase.SUPERSEDED: "dim"}


def render_status(fleet: RolloutReplica, syncs: Sequence[WeightSync]) -> RenderableType:
    """Every value is a `Text`, so that brackets in a message are never read as markup."""
    status, ready = fleet.status, fleet.status.condition("Ready")
    if ready is None:
        health = Text("Unknown: the operator has not seen this fleet. Is it running?", "yellow")
    else:
        health = Text(f"{ready.reason}: {ready.message}", "green" if status.holds("Ready") else "yellow")
    rows = {
        "Fleet": Text(f"{fleet.metadata.namespace}/{fleet.metadata.name}"),
        "Model": Text(fleet.spec.model),
        "Health": health,
        "State": Text(status.state or "-"),
        "Replicas": Text(
            f"{fleet.spec.replicas} desired, {status.ready_replicas} ready, {status.updated_replicas} updated"
        ),
        "Version": Text(f"serving {status.current or '-'}, target {status.target or '-'} (epoch:version)"),
        "Endpoint": Text(status.endpoint or "-"),
    }
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="bold")
    summary.add_column(overflow="fold")
    for name, value in rows.items():
        summary.add_row(name, value)
    return Group(summary, "", *_render_syncs(syncs)) if syncs else summary


def _render_syncs(syncs: Sequence[WeightSync]) -> list[RenderableType]:
    table = Table("SYNC", "VERSION", "PHASE", "UPDATED", "PAUSE", "METHOD", box=None, pad_edge=False)
    notes: list[RenderableType] = []
    for sync in syncs:
        status, pause = sync.status, sync.status.longest_pause_seconds
        phase = status.phase or SyncPhase.PENDING
        table.add_row(
            Text(sync.metadata.name),
            str(sync.version),
            Text(phase, _STYLES.get(phase, "yellow")),
            f"{status.updated_replicas or 0}/{status.replicas or 0}",
            "-" if pause is None else f"{pause * 1000:,.0f} ms",
            status.apply_method or "-",
        )
        if phase not in (SyncPhase.COMPLETE, SyncPhase.SUPERSEDED):
            notes.append(Text(f"\n{sync.metadata.name}: {sync.message}"))
    return [table, *notes]
