"""What a write does to groups: it fills them, and it may lower their oldest version."""

from collections import Counter
from dataclasses import dataclass

from rollout_fleet.queue.index import row_ranges
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import LOST
from rollout_fleet.queue.messages import Key, VersionStamp, WriteRequest


@dataclass
class GrowingGroup:
    """A group that a write adds rows to."""

    size: int
    """The number of rows that it has when it is whole."""
    lead: int | None = None
    """None until it has a row."""
    rows_before: int = 0
    new_rows: int = 0
    oldest: VersionStamp | None = None
    is_lost: bool = False

    def add_range(self, seq: int, stamp: VersionStamp | None) -> None:
        if self.lead is None:
            self.lead = seq
        self.oldest = _older(self.oldest, stamp)


def find_growing(
    index: QueueIndex, part: int, write: WriteRequest, new: list[int]
) -> dict[Key, GrowingGroup]:
    """Returns the groups that the write's rows at the positions `new` join. Raises if one would overflow."""
    if not write.groups:
        return {}
    rows_in_write = Counter(write.groups)
    new_rows = Counter(write.groups[position] for position in new)
    growing = {key: GrowingGroup(write.group_size or rows_in_write[key]) for key in new_rows}

    existing = index.execute(
        "SELECT group_key, group_size, lead, sum(rows), epoch, version, max(state) FROM runs "
        f"INDEXED BY runs_by_group WHERE part = ? AND group_key IN {LIST} GROUP BY group_key",
        part,
        list(new_rows),
    )
    for key, size, lead, rows, epoch, version, state in existing:
        check_size(key, size, write)
        oldest = None if version is None else (epoch, version)
        growing[key] = GrowingGroup(size, lead, rows_before=rows, oldest=oldest, is_lost=state == LOST)

    for key, group in growing.items():
        group.new_rows = new_rows[key]
        rows = group.rows_before + group.new_rows
        if rows > group.size:
            raise ValueError(
                f"Group {key!r} has the size {group.size}, but would get {rows} rows. To write a group in "
                "parts, give group_size from the first."
            )
    return growing


def check_size(key: Key, size: int, write: WriteRequest) -> None:
    """Raises if the write gives another size to a group that exists."""
    if write.group_size not in (None, size):
        raise ValueError(f"Group {key!r} has the size {size}, not {write.group_size}.")


def set_oldest(index: QueueIndex, part: int, key: Key, oldest: VersionStamp) -> None:
    """Gives this version to all the rows that the group has."""
    seqs = index.column(
        "SELECT seq FROM runs INDEXED BY runs_by_group WHERE part = ? AND group_key = ?", part, key
    )
    _set_version(index, part, seqs, oldest)


def lower_versions(index: QueueIndex, part: int, stamps: dict[int, VersionStamp]) -> None:
    """Takes the versions of fields that ranges have gained, by seq. A range and its group keep the oldest."""
    by_group: dict[Key, VersionStamp] = {}
    for row_range in row_ranges.load(index, part, list(stamps)):
        before = None if row_range.version is None else (row_range.epoch, row_range.version)
        oldest = _older(before, stamps[row_range.seq])
        if oldest is None or oldest == before:
            continue
        if (key := row_range.group_key) is None:
            _set_version(index, part, [row_range.seq], oldest)
        else:
            by_group[key] = _older(by_group.get(key), oldest) or oldest
    for key, oldest in by_group.items():
        set_oldest(index, part, key, oldest)


def _older(first: VersionStamp | None, second: VersionStamp | None) -> VersionStamp | None:
    given = filter(None, (first, second))
    return min(given, key=lambda stamp: (stamp[0] or 0, stamp[1]), default=None)


def _set_version(index: QueueIndex, part: int, seqs: list[int], stamp: VersionStamp) -> None:
    index.execute(
        f"UPDATE runs SET epoch = ?, version = ? WHERE part = ? AND seq IN {LIST}", *stamp, part, seqs
    )
    index.execute(
        "UPDATE todo SET epoch = ?, version = ? "
        f"WHERE task IN (SELECT id FROM tasks WHERE part = ?) AND seq IN {LIST}",
        *stamp,
        part,
        seqs,
    )
