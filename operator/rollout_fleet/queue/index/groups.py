"""What a write does to groups: their sizes, and the oldest version in each."""

from collections import Counter
from dataclasses import dataclass

from rollout_fleet.queue.index import row_ranges
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import LOST
from rollout_fleet.queue.messages import Key, Stamp, Write


@dataclass
class Tally:
    size: int
    lead: int | None = None
    """None until it has a row."""
    rows_before: int = 0
    oldest: Stamp | None = None
    is_lost: bool = False
    joining: int = 0

    def admit(self, seq: int, stamp: Stamp | None) -> None:
        self.lead = seq if self.lead is None else self.lead
        self.oldest = _older(self.oldest, stamp)


def tally(ledger: QueueIndex, part: int, write: Write, new: list[int]) -> dict[Key, Tally]:
    """The groups that the rows at the places `new` join, as they are before the write."""
    if not write.groups:
        return {}
    joining, listed = Counter(write.groups[place] for place in new), Counter(write.groups)
    groups = {key: Tally(write.group_size or listed[key]) for key in joining}
    for key, size, lead, rows, epoch, version, state in ledger.run(
        "SELECT group_key, group_size, lead, sum(rows), epoch, version, max(state) FROM runs "
        f"INDEXED BY runs_by_group WHERE part = ? AND group_key IN {EACH} GROUP BY group_key",
        *(part, list(joining)),
    ):
        if write.group_size not in (None, size):
            raise ValueError(f"Group {key!r} has the size {size}, not {write.group_size}.")
        groups[key] = Tally(size, lead, rows, None if version is None else (epoch, version), state == LOST)
    for key, group in groups.items():
        group.joining = joining[key]
        if (rows := group.rows_before + group.joining) > group.size:
            raise ValueError(
                f"Group {key!r} has the size {group.size}, but would get {rows} rows. To write a group in "
                "parts, give group_size from the first."
            )
    return groups


def age(ledger: QueueIndex, part: int, key: Key, oldest: Stamp) -> None:
    """Gives the rows that the group already has its oldest version."""
    members = "SELECT seq FROM runs INDEXED BY runs_by_group WHERE part = ? AND group_key = ?"
    _set_stamp(ledger, part, ledger.column(members, part, key), oldest)


def stamp(ledger: QueueIndex, part: int, stamps: dict[int, Stamp]) -> None:
    """Notes the versions of fields that runs have gained, by the runs' seqs. The oldest holds."""
    by_group: dict[Key, Stamp] = {}
    for run in row_ranges.load(ledger, part, list(stamps)):
        had = None if run.version is None else (run.epoch, run.version)
        if (oldest := _older(had, stamps[run.seq])) and oldest != had:
            if run.group_key is None:
                _set_stamp(ledger, part, [run.seq], oldest)
            else:
                by_group[run.group_key] = _older(by_group.get(run.group_key), oldest) or oldest
    for key, oldest in by_group.items():
        age(ledger, part, key, oldest)


def _older(first: Stamp | None, second: Stamp | None) -> Stamp | None:
    return min(filter(None, (first, second)), key=lambda each: (each[0] or 0, each[1]), default=None)


def _set_stamp(ledger: QueueIndex, part: int, seqs: list[int], oldest: Stamp) -> None:
    ledger.run(
        f"UPDATE runs SET epoch = ?, version = ? WHERE part = ? AND seq IN {EACH}", *oldest, part, seqs
    )
    ledger.run(
        "UPDATE todo SET epoch = ?, version = ? "
        f"WHERE task IN (SELECT id FROM tasks WHERE part = ?) AND seq IN {EACH}",
        *(*oldest, part, seqs),
    )
