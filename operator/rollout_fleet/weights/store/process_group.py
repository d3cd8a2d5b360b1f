"""The processes that publish one version together. This class is a team of one."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
import xxhash

from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.weights.format.blocks import BlockRange, partition

T = TypeVar("T")


class ProcessGroup:
    """All ranks make the same calls in the same order. An error in any rank's work is raised on them all."""

    rank = 0
    size = 1
    data_rank: int | None = 0
    """This rank's place among the data-parallel groups. The ranks of one group train on the same batch."""
    data_size: int | None = 1
    """Both are None if the model does not tell how it is spread."""

    @property
    def data_peers(self) -> "ProcessGroup":
        """The ranks that have this one's `data_rank`, as a team of their own."""
        return self

    def all_gather(self, work: Callable[[], T], kind: Any = None) -> list[T]:
        """Every rank's result, which msgspec must be able to read back as `kind`."""
        return [work()]

    def on_rank_zero(self, work: Callable[[], T], kind: Any = None) -> T:
        """Only rank 0 does the work, and all get its result."""
        return cast(T, self.all_gather(work if self.rank == 0 else lambda: None, kind and kind | None)[0])

    def on_every_rank(self, work: Callable[[], T]) -> T:
        """This rank's own result, once every rank has one."""
        results: list[T] = []
        self.all_gather(lambda: results.append(work()))
        return results[0]

    def check_same(self, value: object, what: str) -> None:
        if self.size > 1:
            digest = xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="sorted"))
            if len(set(self.all_gather(lambda: digest, str))) > 1:
                raise ValueError(f"All ranks must publish the same {what}, but theirs differ.")

    def send(self, data: Bits, rank: int) -> None:
        """Returns once that rank has called `receive`."""
        raise ValueError(f"A team of one has no rank {rank}.")

    def receive(self, room: Bits, rank: int) -> None:
        raise ValueError(f"A team of one has no rank {rank}.")

    def close(self) -> None:
        """Releases the connections between the ranks. No call may follow."""

    def duplicate(self) -> "ProcessGroup":
        """The same ranks, for calls that are made on another thread meanwhile."""
        return self

    def own_ranges(self, ranges: tuple[BlockRange, ...]) -> list[BlockRange]:
        return partition(ranges, self.size)[self.rank]
