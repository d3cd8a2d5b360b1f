"""`Piece`: where the values of one field are, for some consecutive rows.

The index keeps a record for each piece and not for each value, so its work does not grow with each row.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

ENTRY = np.dtype([("size", "<u4"), ("length", "<u4"), ("checksum", "<u8")])
"""What a piece keeps of each value: its size in bytes, its length as samplers see it, and its checksum."""


class Piece(NamedTuple):
    """Values that lie end to end in a chunk, from the byte `start` on."""

    chunk: str
    start: int
    entries: bytes
    """An `ENTRY` for each row."""
    encodings: str
    """A line for each row that says how to decode its value, or one line if they are all the same."""

    @classmethod
    def build(cls, chunk: str, start: int, entries: NDArray[np.void], encodings: Sequence[str]) -> Self:
        joined = encodings[0] if len(set(encodings)) == 1 else "\n".join(encodings)
        return cls(chunk, start, entries.tobytes(), joined)

    @property
    def rows(self) -> int:
        return len(self.entries) // ENTRY.itemsize

    @property
    def table(self) -> NDArray[np.void]:
        """The entries as an array."""
        return np.frombuffer(self.entries, ENTRY)

    @property
    def size(self) -> int:
        """The bytes that all the values take."""
        return int(self.table["size"].sum())

    def row_encodings(self) -> list[str]:
        return self.encodings.split("\n") if "\n" in self.encodings else [self.encodings] * self.rows

    def first_difference(self, other: "Piece") -> int | None:
        """Returns the position of the first row whose value differs in the other piece, if there is one."""
        pairs = zip(self._fingerprints(), other._fingerprints(), strict=True)
        return next((position for position, (own, others) in enumerate(pairs) if own != others), None)

    def cut(self, bounds: Sequence[int]) -> list[Self]:
        """Returns a piece for the rows between each two neighbouring bounds."""
        table = self.table
        encodings = self.row_encodings()
        offsets = [0, *table["size"].cumsum().tolist()]
        return [
            self.build(self.chunk, self.start + offsets[first], table[first:end], encodings[first:end])
            for first, end in pairwise(bounds)
        ]

    def _fingerprints(self) -> list[object]:
        # An encoding's first letter only names the kind of column that the value came in.
        descriptions = [encoding[1:] for encoding in self.row_encodings()]
        return list(zip(self.table.tolist(), descriptions, strict=True))
