"""Records new rows and new fields. A row's field is written once, so the same write again changes nothing."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import accumulate, pairwise

from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import backpressure as backpressure
from rollout_fleet.queue.index import freeing, groups, leases, partitions, prompts, repeats, row_ranges
from rollout_fleet.queue.index.groups import Tally
from rollout_fleet.queue.index.row_ranges import RowRange
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import LIVE, LOST
from rollout_fleet.queue.messages import Key, NotYet, Write
from rollout_fleet.queue.storage.pieces import Piece

Placed = dict[int, RowRange]
"""Live runs, by the place in the write of their first row."""


def commit(ledger: QueueIndex, write: Write) -> list[str] | NotYet:
    """Takes the whole write and returns garbage, or takes none of it while the partition is full."""
    if write.token and not leases.is_held(ledger, write.token):
        return freeing.abandon(ledger, write.chunks)
    if write.epoch is not None:
        partitions.check_epoch(ledger, write.partition, write.epoch)
    ledger.keep_spare_space()
    part = partitions.find(ledger, write.partition)
    known = row_ranges.find_keys(ledger, part, write.keys)
    new = [place for place, key in enumerate(write.keys) if key not in known]
    tallies = groups.tally(ledger, part, write, new)
    if new and not _has_room(ledger, part, write, len(new), tallies):
        freeing.reserve(ledger, write.chunks)
        return NotYet(ledger.changes())

    bounds = {bound for pieces in write.pieces.values() for bound in accumulate(each.rows for each in pieces)}
    old = _find_runs(ledger, part, write, known, bounds)
    added = _add_runs(ledger, part, write, new, bounds, tallies)
    seqs = [run.seq for run in old.values()]
    had = set(ledger.run(f"SELECT seq, field FROM pieces WHERE part = ? AND seq IN {EACH}", part, seqs))
    _add_pieces(ledger, part, write, old | added, had)
    for task, fields in ledger.run("SELECT id, fields FROM tasks WHERE part = ?", part).fetchall():
        wanted = json.loads(fields or "[]")
        given = [field for field in wanted if field in write.pieces]
        row_ranges.insert_todo(ledger, task, added.values(), len(wanted) - len(given) if fields else 1)
        gained = Counter(seq for field in given for seq in seqs if (seq, field) not in had)
        ledger.run_many(
            "UPDATE todo SET missing = missing - ? WHERE task = ? AND seq = ?",
            [(count, task, seq) for seq, count in gained.items()],
        )
    if write.stamps and old:
        grown = [place for place in old if any((old[place].seq, field) not in had for field in write.pieces)]
        groups.stamp(ledger, part, {old[place].seq: write.stamps[place] for place in grown})
    if write.source and added:
        prompts.add(ledger, part, write.source, added[0].lead, len(new))
    elif seqs and not write.source:
        _note_writing_task(ledger, part, write, seqs)
    ledger.note_change()
    return freeing.abandon(ledger, write.chunks)


def _note_writing_task(ledger: QueueIndex, part: int, write: Write, seqs: list[int]) -> None:
    """A write to existing rows is the work of its lease's task, or else of the tasks that hold those rows."""
    ledger.run("UPDATE partitions SET has_workers = 1 WHERE id = ?", part)
    if write.token:
        ledger.run(
            "UPDATE tasks SET writes = 1 WHERE id = (SELECT task FROM leases WHERE token = ?)", write.token
        )
    else:
        ledger.run(
            "UPDATE tasks SET writes = 1 WHERE part = ? AND NOT writes "
            f"AND EXISTS (SELECT 1 FROM todo WHERE task = id AND seq IN {EACH} AND +lease NOTNULL)",
            *(part, seqs),
        )


def _has_room(ledger: QueueIndex, part: int, write: Write, new: int, tallies: dict[Key, Tally]) -> bool:
    if partitions.ending(ledger, write.partition).is_finished:
        raise QueueError(f"Partition {write.partition!r} is finished. Clear it, or write to another.")
    begun = sum(group.joining for group in tallies.values() if group.rows_before)
    return backpressure.admits(ledger, part, new - begun)


def _find_runs(
    ledger: QueueIndex, part: int, write: Write, known: dict[Key, int], bounds: set[int]
) -> Placed:
    """The rows that exist, split so that none of their runs crosses one of the write's pieces or versions."""
    places = {known[key]: place for place, key in enumerate(write.keys) if key in known} if known else {}
    cuts = [seq for seq, place in places.items() if place in bounds or places.get(seq - 1) != place - 1]
    if stamps := write.stamps:
        cuts += [seq for seq, place in places.items() if stamps[place] != stamps[place - 1]]
    found = {places[run.seq]: run for run in row_ranges.isolate(ledger, part, list(places), cuts)}
    for first, run in found.items():
        if run.group_key is not None and write.group_size not in (None, run.group_size):
            raise ValueError(
                f"Group {run.group_key!r} has the size {run.group_size}, not {write.group_size}."
            )
        for place, group in enumerate((write.groups or [])[first : first + run.rows], first):
            if group != run.group_key:
                raise ValueError(f"Row {write.keys[place]!r} is in group {run.group_key!r}, not {group!r}.")
    return {place: run for place, run in found.items() if run.state == LIVE}


def _add_runs(
    ledger: QueueIndex, part: int, write: Write, new: list[int], bounds: set[int], tallies: dict[Key, Tally]
) -> Placed:
    first = ledger.value("SELECT written FROM partitions WHERE id = ?", part)
    labels = [each for each in (write.groups, write.stamps) if each]
    starts = [
        number
        for number, (before, place) in enumerate(pairwise([-2, *new]))
        if place != before + 1
        or place in bounds
        or (labels and any(by[place] != by[before] for by in labels))
    ]
    owners: dict[int, Tally] = {}
    for number in starts:
        owners[number] = tallies[write.groups[new[number]]] if write.groups else Tally(1)
        owners[number].admit(first + number, write.stamps[new[number]] if write.stamps else None)
    for key, group in tallies.items():
        if group.rows_before and group.oldest:
            groups.age(ledger, part, key, group.oldest)

    keys = [write.keys[place] for place in new]
    added = {
        new[start]: _build_run(
            first + start, keys[start:end], write.groups[new[start]] if write.groups else None, owners[start]
        )
        for start, end in pairwise([*starts, len(new)])
    }
    row_ranges.insert(ledger, part, added.values())
    ledger.run("INSERT INTO keys SELECT ?, value, ? + key FROM json_each(?)", part, first, keys)
    lost = sum(run.rows for run in added.values() if run.state == LOST)
    ledger.run(
        "UPDATE partitions SET written = written + ?, rows = rows + ?, lost = lost + ? WHERE id = ?",
        *(len(new), len(new) - lost, lost, part),
    )
    return {place: run for place, run in added.items() if run.state == LIVE}


def _build_run(seq: int, keys: list[Key], group_key: Key | None, group: Tally) -> RowRange:
    epoch, version = group.oldest or (None, None)
    state = LOST if group.is_lost else LIVE
    return RowRange(
        seq,
        len(keys),
        group_key,
        group.lead or 0,
        group.size,
        epoch,
        version,
        state,
        row_ranges.pack_keys(keys),
    )


def _add_pieces(
    ledger: QueueIndex, part: int, write: Write, placed: Placed, had: set[tuple[int, str]]
) -> None:
    chunks = dict(ledger.run(f"SELECT name, id FROM chunks WHERE name IN {EACH} AND due > 0", write.chunks))
    bounds = sorted({bound for place, run in placed.items() for bound in (place, place + run.rows)})
    added = []
    for field, pieces in write.pieces.items():
        for place, piece in _cut(pieces, bounds).items():
            if (run := placed.get(place)) and (run.seq, field) in had:
                repeats.check(ledger, part, run, field, piece, write.token)
            elif run:
                added.append((run.seq, field, chunks.get(piece.chunk, 0), piece))
    cells: Counter[int] = Counter()
    for _, _, chunk, piece in added:
        cells[chunk] += piece.rows
    if 0 in cells:
        raise QueueError("The values of this write were deleted before it was recorded. Repeat it.")
    row_ranges.insert_pieces(ledger, part, added)
    ledger.run_many(
        "UPDATE chunks SET part = ?1, cells = ?2, token = ?3, "
        "task = (SELECT task FROM leases WHERE token = ?3) WHERE id = ?4",
        [(part, count, write.token, chunk) for chunk, count in cells.items()],
    )
    ledger.run(
        "UPDATE partitions SET bytes = bytes + ? WHERE id = ?", sum(each[3].size for each in added), part
    )


def _cut(pieces: list[Piece], bounds: list[int]) -> dict[int, Piece]:
    """A field's pieces, cut again at `bounds`, by the place of their first row."""
    cut: dict[int, Piece] = {}
    first = 0
    for piece in pieces:
        inner = bounds[bisect_right(bounds, first) : bisect_left(bounds, first + piece.rows)]
        parts = piece.cut([0, *(bound - first for bound in inner), piece.rows]) if inner else [piece]
        cut.update(zip([first, *inner], parts, strict=True))
        first += piece.rows
    return cut
