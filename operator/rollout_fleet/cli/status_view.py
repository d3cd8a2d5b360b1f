"""How `rollout-fleet status` shows a fleet. Every value is a `Text`, so brackets are never read as markup."""

from collections.abc import Sequence
from datetime import datetime

import rich.filesize
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync
from rollout_fleet.cli.diagnosis import describe_age
from rollout_fleet.cli.output import one_line
from rollout_fleet.cli.snapshot import Snapshot

_STYLES = {SyncPhase.COMPLETE: "green", SyncPhase.FAILED: "red", SyncPhase.SUPERSEDED: "dim"}


def render_status(snapshot: Snapshot) -> RenderableType:
    fleet, status = snapshot.fleet, snapshot.fleet.status
    rows = {
        "Fleet": Text(f"{fleet.metadata.namespace}/{fleet.metadata.name}"),
        "Model": Text(one_line(fleet.spec.model)),
        "Health": render_health(fleet),
        "State": Text(status.state or "-"),
        "Replicas": Text(
            f"{fleet.spec.replicas} desired, {status.ready_replicas} ready, {status.updated_replicas} updated"
        ),
        "Version": Text(f"serving {status.current or '-'}, target {status.target or '-'} (epoch:version)"),
        "Endpoint": Text(one_line(status.endpoint or "-")),
    }
    lines = [Text.assemble((name.ljust(10), "bold"), value) for name, value in rows.items()]
    syncs: list[RenderableType] = ["", render_syncs(snapshot.syncs, snapshot.time)] if snapshot.syncs else []
    return Group(*lines, *syncs, *render_diagnosis(snapshot.diagnosis))


def render_health(fleet: RolloutReplica) -> Text:
    ready = fleet.status.condition("Ready")
    return Text(
        one_line(ready.reason) if ready else "Unknown", "green" if fleet.status.holds("Ready") else "yellow"
    )


def render_syncs(syncs: Sequence[WeightSync], now: datetime) -> Table:
    table = build_table("SYNC", "VERSION", "PHASE", ">UPDATED", ">PAUSE", "METHOD", ">FETCHED", ">AGE")
    for sync in syncs:
        status = sync.status
        pause = status.longest_pause_seconds
        failed = status.condition("Failed")
        phase = status.phase or SyncPhase.PENDING
        fetched = (status.bytes or 0) + (status.peer_bytes or 0)
        why = f" ({one_line(failed.reason)})" if failed and phase is SyncPhase.FAILED else ""
        table.add_row(
            Text(sync.metadata.name),
            str(sync.version),
            Text(phase + why, _STYLES.get(phase, "yellow")),
            f"{status.updated_replicas or 0}/{status.replicas or 0}",
            "-" if pause is None else f"{pause * 1000:,.0f} ms",
            status.apply_method or "-",
            rich.filesize.decimal(fetched) if fetched else "-",
            describe_age((now - sync.metadata.creation_timestamp).total_seconds()),
        )
    return table


def render_diagnosis(findings: Sequence[str]) -> list[RenderableType]:
    return ["", *(Text(one_line(finding), "yellow") for finding in findings)] if findings else []


def build_table(*headings: str) -> Table:
    """Returns an empty table. A heading that starts with `>` makes a column of right-aligned numbers."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(
            heading.lstrip(">"), justify="right" if heading[0] == ">" else "left", overflow="fold"
        )
    return table
