"""A replica's own copy of a version, which the agent writes and the plugin reads.

A copy is a base file of all the model's bytes, and overlays that list changed elements. So a second version
takes the room and time of its changes alone. An overlay sets values and does not add to them: the agent can
write one into the base while others read through it, and none of them sees a difference.
"""

import mmap
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from rollout_fleet.tensors.dtypes import Bits

INDEX_DTYPE = np.dtype("<u4")


class Extent(msgspec.Struct, frozen=True, array_like=True):
    """A tensor, and where its bytes lie in the base file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Stretch(msgspec.Struct, frozen=True, array_like=True):
    """Changes from `start` on. At `offset` the overlay has their old values, new values and places."""

    start: int
    width: int
    offset: int
    count: int


class Overlay(msgspec.Struct, frozen=True):
    file: str
    parent: str
    """The digest of the weights that it changes."""
    stretches: tuple[Stretch, ...]
    """By `start`. None reaches into the next."""


class CopyRecord(msgspec.Struct, frozen=True):
    base: str
    tensors: dict[str, Extent]
    overlays: tuple[Overlay, ...] = ()


class Changes(NamedTuple):
    indices: Bits
    old: Bits
    new: Bits


class HostCopy:
    def __init__(self, folder: Path, record: CopyRecord, base: Bits) -> None:
        self.record = record
        self.base = base
        self._overlays = [map_file(folder / overlay.file) for overlay in record.overlays]

    @classmethod
    def open(cls, path: Path) -> "HostCopy":
        """Tries again if the agent has just written an overlay into the base and removed it."""
        while True:
            text = path.read_bytes()
            record = msgspec.json.decode(text, type=CopyRecord)
            try:
                return cls(path.parent, record, map_file(path.parent / record.base))
            except FileNotFoundError:
                if path.read_bytes() == text:
                    raise

    def read(self, start: int, end: int, into: Bits | None = None) -> Bits:
        """Without `into`, it may give a view of the base."""
        data = self.base[start:end]
        changes = [each for layer in range(len(self._overlays)) for each in self.changes(layer, start, end)]
        if into is None and not changes:
            return data
        into = np.empty_like(data) if into is None else into
        into[:] = data
        for indices, _, new in changes:
            into.view(new.dtype)[indices] = new
        return into

    def changes(self, layer: int, start: int, end: int) -> Iterator[Changes]:
        """What one overlay does to these bytes, which must be of one width. Places count from `start`."""
        stretches = self.record.overlays[layer].stretches
        first = max(0, bisect_right(stretches, start, key=lambda stretch: stretch.start) - 1)
        for stretch in stretches[first:]:
            if stretch.start >= end:
                break
            indices, old, new = self.unpack(layer, stretch)
            shift = (stretch.start - start) // stretch.width
            limits = np.clip([-shift, (end - stretch.start) // stretch.width], 0, 2**32 - 1)
            low, high = indices.searchsorted(limits.astype(INDEX_DTYPE))
            if low < high:
                yield Changes(np.add(indices[low:high], shift, dtype=np.intp), old[low:high], new[low:high])

    def unpack(self, layer: int, stretch: Stretch) -> Changes:
        data, kind, count = self._overlays[layer], np.dtype(f"<u{stretch.width}"), stretch.count
        old, new = np.frombuffer(data, kind, 2 * count, stretch.offset).reshape(2, count)
        return Changes(np.frombuffer(data, INDEX_DTYPE, count, stretch.offset + 2 * new.nbytes), old, new)


def map_file(path: Path, access: int = mmap.ACCESS_COPY) -> Bits:
    with path.open("r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
        has_bytes = file.seek(0, 2)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=access) if has_bytes else b"", np.uint8)
