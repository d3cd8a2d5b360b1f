"""Packs a write's values into chunks, and gathers a batch's values from them.

Each value has a checksum in the ledger, so a store that loses or damages bytes never gives wrong data.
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
from rollout_fleet.queue.storage.stores import Span, Store, in_calls

PIECE_ROWS = 1024
"""Taking some rows of a piece rewrites the rest of it, so pieces stay small."""


def pack(
    fields: Mapping[str, columns.Encoded], chunk_bytes: int, new_name: Callable[[], str]
) -> tuple[dict[str, list[Buffer]], dict[str, list[Piece]]]:
    """Returns each chunk's parts, and each field's pieces. A value is never divided between chunks."""
    chunks: dict[str, list[Buffer]] = {}
    pieces: dict[str, list[Piece]] = {field: [] for field in fields}
    name, used = "", 0
    for field, (data, sizes, tensor_specs, lengths) in fields.items():
        entries, starts, first = np.empty(len(sizes), ENTRY), list(accumulate(sizes, initial=0)), 0
        entries["size"], entries["length"], entries["checksum"] = sizes, lengths, _checksums(data, sizes)
        while first < len(sizes):
            if not name or (used and used + sizes[first] > chunk_bytes):
                name, used = new_name(), 0
            fitting = bisect_right(starts, starts[first] + chunk_bytes - used) - 1
            end = min(max(fitting, first + 1), first + PIECE_ROWS)
            chunks.setdefault(name, []).append(data[starts[first] : starts[end]])
            pieces[field].append(Piece.build(name, used, entries[first:end], tensor_specs[first:end]))
            used, first = used + starts[end] - starts[first], end
    return chunks, pieces


def write(store: Store, chunks: Mapping[str, Sequence[Buffer]]) -> None:
    joined = ((name, parts[0] if len(parts) == 1 else b"".join(parts)) for name, parts in chunks.items())
    for call in in_calls(joined, lambda chunk: len(chunk[1])):
        store.write(dict(call))


def gather(store: Store, fields: Mapping[str, Sequence[Piece]]) -> tuple[dict[str, Any], set[int]]:
    """Returns the columns, or else the places of the rows whose values are missing or damaged."""
    data, lost = _read(store, fields), set()
    tables = {
        field: np.frombuffer(b"".join(piece.entries for piece in fields[field]), ENTRY) for field in fields
    }
    for field, table in tables.items():
        found = _checksums(memoryview(data[field]), table["size"].tolist())
        lost.update(np.flatnonzero(found != table["checksum"]).tolist())
    if lost:
        return {}, lost
    tensor_specs = {
        field: [form for piece in fields[field] for form in piece.list_tensor_specs()] for field in fields
    }
    return {
        field: columns.decode(data.pop(field), table["size"].tolist(), tensor_specs[field])
        for field, table in tables.items()
    }, lost


def _read(store: Store, fields: Mapping[str, Sequence[Piece]]) -> dict[str, bytearray]:
    """Each field's values end to end, with zeros for what the store lacks."""
    spans = [(field, span) for field, pieces in fields.items() for span in _spans(pieces)]
    data = {field: bytearray() for field in fields}
    for call in in_calls(spans, lambda each: each[1].size):
        for (field, span), found in zip(call, store.read([span for _, span in call]), strict=True):
            if found is None or len(found) < span.size:
                found = bytes(found or b"").ljust(span.size, b"\0")
            if isinstance(found, bytearray) and not data[field]:
                data[field] = found
            else:
                data[field] += found
    return data


def _spans(pieces: Sequence[Piece]) -> list[Span]:
    """Neighbours in a chunk are read as one."""
    spans: list[Span] = []
    for piece in pieces:
        if spans and (spans[-1].chunk, spans[-1].start + spans[-1].size) == (piece.chunk, piece.start):
            spans[-1] = spans[-1]._replace(size=spans[-1].size + piece.size)
        elif size := piece.size:
            spans.append(Span(piece.chunk, piece.start, size))
    return spans


def _checksums(data: memoryview, sizes: Sequence[int]) -> NDArray[np.uint64]:
    starts = list(accumulate(sizes, initial=0))
    values = map(data.__getitem__, map(slice, starts, starts[1:]))
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64, len(sizes))
