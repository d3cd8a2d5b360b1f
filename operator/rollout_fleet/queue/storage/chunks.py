"""Packs a write's values into chunks, and gathers a batch's values from them.

Each value has a checksum in the index, so a store that loses or damages bytes never gives wrong data.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from rollout_fleet.queue.storage import columns
from rollout_fleet.queue.storage.arrays import Buffer
from rollout_fleet.queue.storage.pieces import ENTRY, Piece
from rollout_fleet.queue.storage.stores import Span, Store, split_into_calls

MAX_PIECE_ROWS = 1024
"""Pieces stay small, since taking some rows of one rewrites the index's record of the rest."""


def pack(
    fields: Mapping[str, columns.Encoded], chunk_bytes: int, new_name: Callable[[], str]
) -> tuple[dict[str, list[Buffer]], dict[str, list[Piece]]]:
    """Returns each chunk's contents, and each field's pieces. A value is never divided between chunks."""
    contents: dict[str, list[Buffer]] = {}
    pieces: dict[str, list[Piece]] = {field: [] for field in fields}
    chunk = ""
    used = 0
    for field, column in fields.items():
        entries = _entries(column)
        offsets = list(accumulate(column.sizes, initial=0))
        first = 0
        while first < len(entries):
            if not chunk or (used and used + column.sizes[first] > chunk_bytes):
                chunk = new_name()
                used = 0
            # A piece takes the rows that fit into the chunk, and at least one however large that is.
            end_of_fitting = bisect_right(offsets, offsets[first] + chunk_bytes - used) - 1
            end = min(max(end_of_fitting, first + 1), first + MAX_PIECE_ROWS)
            contents.setdefault(chunk, []).append(column.data[offsets[first] : offsets[end]])
            pieces[field].append(Piece.build(chunk, used, entries[first:end], column.encodings[first:end]))
            used += offsets[end] - offsets[first]
            first = end
    return contents, pieces


def write(store: Store, contents: Mapping[str, Sequence[Buffer]]) -> None:
    """Stores the chunks that `pack` made."""
    joined = ((name, parts[0] if len(parts) == 1 else b"".join(parts)) for name, parts in contents.items())
    for call in split_into_calls(joined, lambda chunk: len(chunk[1])):
        store.write(dict(call))


def gather(store: Store, fields: Mapping[str, Sequence[Piece]]) -> tuple[dict[str, Any], set[int]]:
    """Returns the columns, or else the positions of the rows whose values are missing or damaged."""
    data = _read(store, fields)
    sizes = {}
    damaged = set()
    for field, pieces in fields.items():
        table = np.frombuffer(b"".join(piece.entries for piece in pieces), ENTRY)
        sizes[field] = table["size"].tolist()
        checksums = _checksums(memoryview(data[field]), sizes[field])
        damaged.update(np.flatnonzero(checksums != table["checksum"]).tolist())
    if damaged:
        return {}, damaged

    decoded = {}
    for field, pieces in fields.items():
        encodings = [encoding for piece in pieces for encoding in piece.row_encodings()]
        decoded[field] = columns.decode(data.pop(field), sizes[field], encodings)
    return decoded, set()


def _entries(column: columns.Encoded) -> NDArray[np.void]:
    entries = np.empty(len(column.sizes), ENTRY)
    entries["size"] = column.sizes
    entries["length"] = column.lengths
    entries["checksum"] = _checksums(column.data, column.sizes)
    return entries


def _read(store: Store, fields: Mapping[str, Sequence[Piece]]) -> dict[str, bytearray]:
    """Returns each field's values end to end, with zeros for what the store lacks."""
    spans = [(field, span) for field, pieces in fields.items() for span in _merged_spans(pieces)]
    data = {field: bytearray() for field in fields}
    for call in split_into_calls(spans, lambda each: each[1].size):
        results = store.read([span for _, span in call])
        for (field, span), found in zip(call, results, strict=True):
            if found is None or len(found) < span.size:
                found = bytes(found or b"").ljust(span.size, b"\0")
            if isinstance(found, bytearray) and not data[field]:
                data[field] = found  # saves a copy
            else:
                data[field] += found
    return data


def _merged_spans(pieces: Sequence[Piece]) -> list[Span]:
    """Returns the spans to read. Pieces that are neighbours in a chunk become one span."""
    spans: list[Span] = []
    for piece in pieces:
        last = spans[-1] if spans else None
        if last and last.chunk == piece.chunk and last.start + last.size == piece.start:
            spans[-1] = last._replace(size=last.size + piece.size)
        elif size := piece.size:
            spans.append(Span(piece.chunk, piece.start, size))
    return spans


def _checksums(data: memoryview, sizes: Sequence[int]) -> NDArray[np.uint64]:
    offsets = list(accumulate(sizes, initial=0))
    values = map(data.__getitem__, map(slice, offsets, offsets[1:]))  # no Python runs for each row
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64, len(sizes))
