"""The arguments and results of the index's operations. They are plain data, so that Ray can carry them."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from rollout_fleet.queue.storage.pieces import Piece

Key = str | int
"""The id of a row or of a group."""
VersionStamp = tuple[int | None, int]
"""A weight version as the index keeps it: the epoch, if the user gave one, and the number."""


@dataclass(frozen=True)
class Settings:
    """The settings that stay with a queue's folder. None leaves a setting as it is."""

    payloads: str
    """The kind of store that holds the values."""
    max_rows: int | None = None
    max_bytes: int | None = None
    free_after: list[str] | None = None


class GroupSource(NamedTuple):
    """The stream's prompt that a group was sampled for."""

    writer: str
    stream: str
    prompt: int


@dataclass(frozen=True)
class WriteRequest:
    """New rows, or more fields for rows that exist. `keys`, `groups` and `stamps` have an item per row."""

    partition: str
    keys: list[Key]
    groups: list[Key] | None = None
    group_size: int | None = None
    stamps: list[VersionStamp] | None = None
    token: str | None = None
    """The lease under which a batch's fields are written back."""
    epoch: int | None = None
    """The epoch of the run whose stream writes."""
    source: GroupSource | None = None
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    """Where each field's values are in the store."""
    chunks: list[str] = field(default_factory=list)
    """The chunks that were stored for this write."""


class BalancedRank(NamedTuple):
    """The rank that reads with the sampler `Balanced`, and the field whose lengths are evened out."""

    rank: int
    ranks: int
    by: str


@dataclass(frozen=True)
class ReadRequest:
    """A task's request for one batch."""

    partition: str
    task: str
    fields: list[str]
    size: int
    min_size: int
    token: str
    """The name of the batch's lease. The reader chooses it, so a call that is sent twice takes one batch."""
    lease_seconds: float
    version: VersionStamp | None = None
    max_staleness: int | None = None
    in_groups: bool = False
    """Whether the batch is made of whole groups, which the sizes then count."""
    balanced: BalancedRank | None = None
    holding: list[str] = field(default_factory=list)
    """The tokens of batches that the reader will not end before this call returns."""

    @property
    def ranks(self) -> int:
        """The number of ranks that each get a batch of `size` when this one does."""
        return self.balanced.ranks if self.balanced else 1


@dataclass(frozen=True)
class Grant:
    """The rows that were leased to a reader, and where their values are in the store."""

    keys: list[Key]
    groups: list[Key | None]
    versions: list[int | None]
    pieces: dict[str, list[Piece]]


@dataclass(frozen=True)
class NotYet:
    """The answer to a read that finds no batch, or to a write that finds no room."""

    changes: int
    """The index's change counter. It is no use to ask again until that moves or a lease runs out."""
    is_over: bool = False
    """Whether the partition is finished, and nothing more will become ready for this reader."""
    failure: str | None = None
    """Why a stream that writes to the partition has stopped."""
    may_grow: bool = True
    """Whether more rows may become ready, other than from a lease that ends."""


@dataclass(frozen=True)
class ReadyRow:
    """What a user's sampler is told about a row."""

    id: Key
    group: Key | None
    group_size: int
    version: int | None
    lengths: dict[str, int]
    """For each field that was asked for: a tensor's first dimension, the length of a list or a text, or 1."""


@dataclass(frozen=True)
class TaskStats:
    """How many of a partition's rows are in each state, for one task."""

    waiting: int
    leased: int
    done: int
    stale: int


@dataclass(frozen=True)
class QueueStats:
    """What one partition holds. All figures but `bytes` count rows."""

    rows: int = 0
    bytes: int = 0
    lost: int = 0
    tasks: dict[str, TaskStats] = field(default_factory=dict)


class Writer(NamedTuple):
    """One rank of a rollout stream that writes into a partition."""

    name: str
    """New each time that the stream starts."""
    stream: str
    """The same after a resume."""
    epoch: int
    rank: int
    ranks: int


class Stage(IntEnum):
    """How far a stream's group has come on its way to the trainer. The index stores these numbers."""

    WAITING = 0
    TAKEN = 1
    """The trainer has leased some of its rows."""
    BEGUN = 2
    """The trainer has acknowledged some of its rows."""
    TRAINED = 3
    RETURNED = 4
    """It went stale or was lost, so the stream samples its prompt again."""
    PRESUMED = 5
    """A task that gave no version has had it. Until the next publish, another may prove to be the trainer."""


class StageEvent(NamedTuple):
    """Tells a stream that the group of one of its prompts has reached a stage."""

    number: int
    """It grows with each event, so that a stream can say which ones it has seen."""
    prompt: int
    stage: Stage


class TrainerDemand(NamedTuple):
    """What the trainer asks of one rank of a stream. Sizes are in groups."""

    batch_size: int
    wanted: int
    """How many groups it takes to end the trainer's wait, or 0 if the trainer is not waiting."""
    max_staleness: int | None
    min_version: int | None
    """The oldest version that the trainer's own staleness limit admits."""


@dataclass(frozen=True)
class StreamUpdate:
    """What a stream learns each time that it polls the index."""

    changes: int
    """The index's change counter."""
    events: list[StageEvent]
    is_open: bool
    """Whether the partition still takes a group that is sampled again."""
    demand: TrainerDemand | None
    """None until a trainer reads."""


@dataclass(frozen=True)
class LastRead:
    """What the index stores of a task's last read, for the streams that write to its partition."""

    size: int
    in_groups: bool
    version: VersionStamp | None
    max_staleness: int | None
