"""The ways to choose a batch. With no sampler, rows come in the order that they were written."""

import heapq
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from rollout_fleet.queue.messages import ReadyRow, Seat

MAX_RANKS = 16_384


@dataclass(frozen=True)
class WholeGroups:
    """A group comes when all of its rows are ready, and the batch's size counts groups."""


@dataclass(frozen=True)
class Balanced:
    """Deals each rank the same number of rows, or of whole groups, with about the same total length."""

    rank: int
    world_size: int
    _: KW_ONLY
    by: str = "token_ids"
    """The field whose lengths count."""
    groups: bool = False

    def __post_init__(self) -> None:
        if not 0 <= operator.index(self.rank) < operator.index(self.world_size) <= MAX_RANKS:
            raise ValueError(
                f"rank must be from 0 to world_size - 1, and world_size at most {MAX_RANKS}, but they are "
                f"{self.rank} and {self.world_size}."
            )


OwnSampler = Callable[[list[ReadyRow], int], Iterable[ReadyRow] | None]
"""Is given the oldest ready rows and the size. Returns the batch's rows, or none to wait for more."""

Sampler = WholeGroups | Balanced | OwnSampler


def describe(sampler: Sampler | None, fields: list[str]) -> tuple[bool, Seat | None]:
    """For the ledger: whether to choose whole groups, and for which rank to deal."""
    if isinstance(sampler, Balanced):
        if sampler.by not in fields:
            raise ValueError(
                f"Balanced goes by {sampler.by!r}. Ask for that field, or set `by` to one of {fields}."
            )
        return bool(sampler.groups), Seat(int(sampler.rank), int(sampler.world_size), sampler.by)
    if isinstance(sampler, type) or not (callable(sampler) or isinstance(sampler, WholeGroups | None)):
        raise TypeError(f"sampler must be WholeGroups(), Balanced(...) or a function, not {sampler!r:.80}.")
    return isinstance(sampler, WholeGroups), None


def balance(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's places in `lengths`. Their counts differ by one at most.

    The longest item that is left goes to the lightest share that has room.
    """
    fewest, spare = divmod(len(lengths), ranks)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    lightest = [(0, rank) for rank in range(ranks)]
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        total, rank = heapq.heappop(lightest)
        while len(shares[rank]) >= fewest + bool(spare):
            total, rank = heapq.heappop(lightest)
        spare -= len(shares[rank]) == fewest
        shares[rank].append(place)
        heapq.heappush(lightest, (total + lengths[place], rank))
    return shares
