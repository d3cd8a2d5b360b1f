"""What a write does to groups: their sizes, and the oldest version in each."""

from collections import Counter
from dataclasses import dataclass

from rollout_fleet.trajectories.queue.ledger.database import EACH, Ledger
from rollout_fleet.trajectories.queue.ledger.schema import LOST
from rollout_fleet.trajectories.queue.messages import Key, Stamp, Write


@dataclass
class Tally:
    size: int
    lead: int | None = None
    """None until it has a row."""
    rows_before: int = 0
    oldest: Stamp | None = None
    is_lost: bool = False

    def admit(self, seq: int, stamp: Stamp | None) -> None:
        self.lead = seq if self.lead is None else self.lead
        stamps = [each for each in (self.oldest, stamp) if each]
        self.oldest = min(stamps, key=lambda each: (each[0] or 0, each[1]), default=None)


def tally(ledger: Ledger, part: int, write: Write, new: list[int]) -> dict[Key, Tally]:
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
        if (rows := group.rows_before + joining[key]) > group.size:
            raise ValueError(
                f"Group {key!r} has the size {group.size}, but would get {rows} rows. To write a group in "
                "parts, give group_size from the first."
            )
    return groups


def age(ledger: Ledger, part: int, key: Key, oldest: Stamp) -> None:
    """Gives the rows that the group already has its oldest version."""
    seqs = ledger.column(
        "UPDATE runs INDEXED BY runs_by_group SET epoch = ?, version = ? WHERE part = ? AND group_key = ? "
        "RETURNING seq",
        *(*oldest, part, key),
    )
    ledger.run(
        "UPDATE todo SET epoch = ?, version = ? "
        f"WHERE task IN (SELECT id FROM tasks WHERE part = ?) AND seq IN {EACH}",
        *(*oldest, part, seqs),
    )
