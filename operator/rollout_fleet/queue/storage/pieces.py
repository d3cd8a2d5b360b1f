"""Where one field of some consecutive rows lies. The ledger keeps pieces, so its cost is not for each row."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

ENTRY = np.dtype([("size", "<u4"), ("length", "<u4"), ("checksum", "<u8")])
"""What is kept of each value."""


class Piece(NamedTuple):
    chunk: str
    start: int
    entries: bytes
    tensor_specs: str
    """A line for each row, or one for all."""

    @classmethod
    def build(cls, chunk: str, start: int, entries: NDArray[np.void], tensor_specs: Sequence[str]) -> Self:
        return cls(
            chunk,
            start,
            entries.tobytes(),
            tensor_specs[0] if len(set(tensor_specs)) == 1 else "\n".join(tensor_specs),
        )

    @property
    def rows(self) -> int:
        return len(self.entries) // ENTRY.itemsize

    @property
    def table(self) -> NDArray[np.void]:
        return np.frombuffer(self.entries, ENTRY)

    @property
    def size(self) -> int:
        return int(self.table["size"].sum())

    def list_tensor_specs(self) -> list[str]:
        return self.tensor_specs.split("\n") if "\n" in self.tensor_specs else [self.tensor_specs] * self.rows

    def first_difference(self, other: "Piece") -> int | None:
        """Returns the first row whose value is another. A form's letter only names the kind of column."""
        mine, theirs = (
            zip(each.table.tolist(), each.list_tensor_specs(), strict=True) for each in (self, other)
        )
        for place, ((entry, form), (other_entry, other_form)) in enumerate(zip(mine, theirs, strict=True)):
            if (entry, form[1:]) != (other_entry, other_form[1:]):
                return place
        return None

    def cut(self, bounds: Sequence[int]) -> list[Self]:
        """The rows between each two neighbouring bounds."""
        table, tensor_specs = self.table, self.list_tensor_specs()
        starts = [0, *table["size"].cumsum().tolist()]
        return [
            self.build(self.chunk, self.start + starts[first], table[first:end], tensor_specs[first:end])
            for first, end in pairwise(bounds)
        ]
