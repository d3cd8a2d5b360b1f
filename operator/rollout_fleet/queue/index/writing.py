"""Records a write: the rows that it makes, and the rows that it gives more fields.

A position is a row's place in the write. The write's ranges are kept by the position of their first row.
"""

import json
from collections import Counter
from itertools import accumulate, pairwise

from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import (
    backpressure,
    fields,
    freeing,
    groups,
    leases,
    partitions,
    prompts,
    row_ranges,
)
from rollout_fleet.queue.index.fields import StoredFields
from rollout_fleet.queue.index.groups import GrowingGroup
from rollout_fleet.queue.index.row_ranges import RowRange
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import LIVE, LOST
from rollout_fleet.queue.messages import Key, NotYet, WriteRequest


def commit(index: QueueIndex, write: WriteRequest) -> list[str] | NotYet:
    """Records the whole write and returns garbage, or records none of it while the partition is full."""
    if write.token and not leases.is_held(index, write.token):
        return freeing.end_reservation(index, write.chunks)
    if write.epoch is not None:
        partitions.check_epoch(index, write.partition, write.epoch)
    index.keep_spare_space()

    part = partitions.ensure(index, write.partition)
    known = row_ranges.find_keys(index, part, write.keys)
    new = [position for position, key in enumerate(write.keys) if key not in known]
    growing = groups.find_growing(index, part, write, new)
    if new and not _has_room(index, part, write, len(new), growing):
        freeing.reserve(index, write.chunks)
        return NotYet(index.changes())

    piece_ends = {end for pieces in write.pieces.values() for end in accumulate(each.rows for each in pieces)}
    existing = _isolate_existing_rows(index, part, write, known, piece_ends)
    added = _add_rows(index, part, write, new, piece_ends, growing)
    existing_seqs = [each.seq for each in existing.values()]
    stored = fields.find_stored(index, part, existing_seqs)
    fields.add(index, part, write, existing | added, stored)
    _update_tasks(index, part, write, list(added.values()), existing_seqs, stored)
    _update_versions(index, part, write, existing, stored)

    if write.source and added:
        prompts.add(index, part, write.source, added[0].lead, len(new))
    elif existing and not write.source:
        _mark_workers(index, part, write.token, existing_seqs)
    index.note_change()
    return freeing.end_reservation(index, write.chunks)


def _has_room(
    index: QueueIndex, part: int, write: WriteRequest, new_rows: int, growing: dict[Key, GrowingGroup]
) -> bool:
    """Returns whether the new rows may come in.

    The rest of a group that has begun always may, since the group cannot leave without it.
    """
    if partitions.status(index, write.partition).is_finished:
        raise QueueError(f"Partition {write.partition!r} is finished. Clear it, or write to another.")
    in_begun_groups = sum(group.new_rows for group in growing.values() if group.rows_before)
    return backpressure.admits(index, part, new_rows - in_begun_groups)


def _isolate_existing_rows(
    index: QueueIndex, part: int, write: WriteRequest, known: dict[Key, int], piece_ends: set[int]
) -> dict[int, RowRange]:
    """Returns the live ranges of the rows that exist, split so that each is in one piece and one version."""
    if not known:
        return {}
    position_of = {known[key]: position for position, key in enumerate(write.keys) if key in known}
    stamps = write.stamps
    cuts = [
        seq
        for seq, position in position_of.items()
        if position in piece_ends
        or position_of.get(seq - 1) != position - 1
        or (stamps and stamps[position] != stamps[position - 1])
    ]
    ranges = {
        position_of[each.seq]: each for each in row_ranges.isolate(index, part, list(position_of), cuts)
    }
    for first, row_range in ranges.items():
        _check_same_group(write, first, row_range)
    return {first: row_range for first, row_range in ranges.items() if row_range.state == LIVE}


def _check_same_group(write: WriteRequest, first: int, row_range: RowRange) -> None:
    """Raises if the write would move the range's rows to another group, or resize theirs."""
    if row_range.group_key is not None:
        groups.check_size(row_range.group_key, row_range.group_size, write)
    if write.groups:
        for position, group in enumerate(write.groups[first : first + row_range.rows], first):
            if group != row_range.group_key:
                key = write.keys[position]
                raise ValueError(f"Row {key!r} is in group {row_range.group_key!r}, not {group!r}.")


def _add_rows(
    index: QueueIndex,
    part: int,
    write: WriteRequest,
    new: list[int],
    piece_ends: set[int],
    growing: dict[Key, GrowingGroup],
) -> dict[int, RowRange]:
    """Makes ranges of the rows at the positions `new`, and returns the live ones.

    A row that joins a lost group is lost with it.
    """
    first_seq = index.value("SELECT written FROM partitions WHERE id = ?", part)
    starts = _range_starts(write, new, piece_ends)

    # A range has its group's oldest version, so the groups must see all their ranges before any is built.
    group_at: dict[int, GrowingGroup] = {}
    for start in starts:
        position = new[start]
        group_at[start] = growing[write.groups[position]] if write.groups else GrowingGroup(size=1)
        group_at[start].add_range(first_seq + start, write.stamps[position] if write.stamps else None)
    for key, group in growing.items():
        if group.rows_before and group.oldest:
            groups.set_oldest(index, part, key, group.oldest)

    keys = [write.keys[position] for position in new]
    added = {}
    for start, end in pairwise([*starts, len(new)]):
        position = new[start]
        group_key = write.groups[position] if write.groups else None
        added[position] = _build_range(first_seq + start, keys[start:end], group_key, group_at[start])
    row_ranges.insert(index, part, added.values())
    index.execute("INSERT INTO keys SELECT ?, value, ? + key FROM json_each(?)", part, first_seq, keys)

    lost = sum(each.rows for each in added.values() if each.state == LOST)
    count_rows = "UPDATE partitions SET written = written + ?, rows = rows + ?, lost = lost + ? WHERE id = ?"
    index.execute(count_rows, len(new), len(new) - lost, lost, part)
    return {position: each for position, each in added.items() if each.state == LIVE}


def _range_starts(write: WriteRequest, new: list[int], piece_ends: set[int]) -> list[int]:
    """Returns the indices into `new` where a range begins: at a gap, or a new piece, group or version."""
    labels = [column for column in (write.groups, write.stamps) if column]
    before_the_first = -2  # no neighbour of any position, so the first row always begins a range
    return [
        start
        for start, (before, position) in enumerate(pairwise([before_the_first, *new]))
        if position != before + 1
        or position in piece_ends
        or (labels and any(column[position] != column[before] for column in labels))
    ]


def _build_range(seq: int, keys: list[Key], group_key: Key | None, group: GrowingGroup) -> RowRange:
    epoch, version = group.oldest or (None, None)
    return RowRange(
        seq=seq,
        rows=len(keys),
        group_key=group_key,
        lead=group.lead or 0,
        group_size=group.size,
        epoch=epoch,
        version=version,
        state=LOST if group.is_lost else LIVE,
        packed_keys=row_ranges.pack_keys(keys),
    )


def _update_tasks(
    index: QueueIndex,
    part: int,
    write: WriteRequest,
    added: list[RowRange],
    existing_seqs: list[int],
    stored: StoredFields,
) -> None:
    """Puts the new ranges on every task's list, and counts down what the existing ones still lack."""
    for task, task_fields in index.execute("SELECT id, fields FROM tasks WHERE part = ?", part).fetchall():
        wanted = json.loads(task_fields or "[]")
        given = [field for field in wanted if field in write.pieces]
        # A task of `free_after` names no fields until its first read, and nothing is ready for it before.
        missing = len(wanted) - len(given) if task_fields else 1
        row_ranges.insert_todo(index, task, added, missing)
        gained = Counter(seq for field in given for seq in existing_seqs if (seq, field) not in stored)
        index.execute_many(
            "UPDATE todo SET missing = missing - ? WHERE task = ? AND seq = ?",
            [(count, task, seq) for seq, count in gained.items()],
        )


def _update_versions(
    index: QueueIndex, part: int, write: WriteRequest, existing: dict[int, RowRange], stored: StoredFields
) -> None:
    """Applies the write's versions to the existing rows that gain a field. A mere repeat changes none."""
    if not (write.stamps and existing):
        return
    stamps = {
        row_range.seq: write.stamps[position]
        for position, row_range in existing.items()
        if any((row_range.seq, field) not in stored for field in write.pieces)
    }
    groups.lower_versions(index, part, stamps)


def _mark_workers(index: QueueIndex, part: int, token: str | None, seqs: list[int]) -> None:
    """Records that a task writes fields: that of the write's lease, or else those that hold the rows."""
    index.execute("UPDATE partitions SET has_workers = 1 WHERE id = ?", part)
    if token:
        index.execute(
            "UPDATE tasks SET writes = 1 WHERE id = (SELECT task FROM leases WHERE token = ?)", token
        )
    else:
        index.execute(
            "UPDATE tasks SET writes = 1 WHERE part = ? AND NOT writes "
            f"AND EXISTS (SELECT 1 FROM todo WHERE task = id AND seq IN {LIST} AND +lease NOTNULL)",
            part,
            seqs,
        )
