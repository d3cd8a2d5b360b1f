"""The ways to choose a batch. With no sampler, rows come in the order that they were written."""

import heapq
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from rollout_fleet.queue.messages import BalancedRank, ReadyRow

MAX_RANKS = 16_384


@dataclass(frozen=True)
class WholeGroups:
    """Reads only groups whose rows are all ready. The batch's size then counts groups."""


@dataclass(frozen=True)
class Balanced:
    """Deals each rank the same number of rows, or of whole groups, with about the same total length."""

    rank: int
    world_size: int
    _: KW_ONLY
    by: str = "token_ids"
    """The field whose lengths are evened out."""
    groups: bool = False

    def __post_init__(self) -> None:
        if not 0 <= operator.index(self.rank) < operator.index(self.world_size) <= MAX_RANKS:
            raise ValueError(
                f"rank must be from 0 to world_size - 1, and world_size at most {MAX_RANKS}, but they are "
                f"{self.rank} and {self.world_size}."
            )


SamplerFunction = Callable[[list[ReadyRow], int], Iterable[ReadyRow] | None]
"""A user's sampler takes the oldest ready rows and the size. It returns the batch, or nothing to wait."""

Sampler = WholeGroups | Balanced | SamplerFunction


def describe(sampler: Sampler | None, fields: list[str]) -> tuple[bool, BalancedRank | None]:
    """Returns what the index must know: whether to choose whole groups, and for which rank to deal."""
    if isinstance(sampler, Balanced):
        if sampler.by not in fields:
            raise ValueError(
                f"Balanced goes by {sampler.by!r}. Ask for that field, or set `by` to one of {fields}."
            )
        return bool(sampler.groups), BalancedRank(int(sampler.rank), int(sampler.world_size), sampler.by)
    if isinstance(sampler, type) or not (callable(sampler) or isinstance(sampler, WholeGroups | None)):
        raise TypeError(f"sampler must be WholeGroups(), Balanced(...) or a function, not {sampler!r:.80}.")
    return isinstance(sampler, WholeGroups), None


def balance(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Returns each rank's share, as positions in `lengths`. The shares' counts differ by one at most.

    The longest item that is left always goes to the lightest share that has room.
    """
    base_count, extra_items = divmod(len(lengths), ranks)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    lightest = [(0, rank) for rank in range(ranks)]
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        max_count = base_count + 1 if extra_items else base_count
        total, rank = heapq.heappop(lightest)
        while len(shares[rank]) >= max_count:
            total, rank = heapq.heappop(lightest)
        if len(shares[rank]) == base_count:
            extra_items -= 1
        shares[rank].append(position)
        heapq.heappush(lightest, (total + lengths[position], rank))
    return shares
