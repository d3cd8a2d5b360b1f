"""What a queue's handle and its ledger, which may be in another process, say to each other."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from rollout_fleet.queue.storage.pieces import Piece

Key = str | int
"""The id of a row or of a group."""
Stamp = tuple[int | None, int]
"""An epoch, if one was given, and a version."""


@dataclass(frozen=True)
class Settings:
    """None leaves a setting as the ledger has it."""

    payloads: str
    max_rows: int | None = None
    max_bytes: int | None = None
    free_after: list[str] | None = None


class Source(NamedTuple):
    """The prompt of a stream that a group was sampled for."""

    writer: str
    stream: str
    prompt: int


@dataclass(frozen=True)
class Write:
    partition: str
    keys: list[Key]
    groups: list[Key] | None = None
    group_size: int | None = None
    stamps: list[Stamp] | None = None
    token: str | None = None
    """Of the lease under which fields are written back."""
    epoch: int | None = None
    """Of the run whose stream writes."""
    source: Source | None = None
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    chunks: list[str] = field(default_factory=list)


class Writer(NamedTuple):
    """One rank of a stream that writes into a partition."""

    name: str
    stream: str
    epoch: int
    rank: int
    ranks: int


class Stage(IntEnum):
    """How far a stream's group has come. The ledger stores these numbers."""

    WAITING = 0
    TAKEN = 1
    """The trainer has leased some of its rows."""
    BEGUN = 2
    """The trainer has acknowledged some of its rows."""
    TRAINED = 3
    RETURNED = 4
    """It went stale or was lost, so its prompt is the stream's again."""
    PRESUMED = 5
    """A task that gave no version has had it. Until the next publish, another may prove to be the trainer."""


class TrainerDemand(NamedTuple):
    """What the trainer asks of one rank of a stream. Sizes are in groups."""

    batch: int
    wanted: int
    """The groups that it takes to end the trainer's wait, or 0 if it is not waiting."""
    max_staleness: int | None
    min_version: int | None
    """The oldest that the trainer's own limit admits."""


@dataclass(frozen=True)
class Progress:
    changes: int
    news: list[tuple[int, int, Stage]]
    """Each has its number, a prompt's index, and the stage that its group has reached."""
    is_open: bool
    """Whether the partition still takes a group that is sampled again."""
    demand: TrainerDemand | None
    """None until a trainer reads."""


@dataclass(frozen=True)
class LastAsk:
    """What the ledger keeps of a task's last read, for the streams that write to its partition."""

    size: int
    in_groups: bool
    version: Stamp | None
    max_staleness: int | None


class Seat(NamedTuple):
    rank: int
    ranks: int
    by: str


@dataclass(frozen=True)
class Ask:
    partition: str
    task: str
    fields: list[str]
    size: int
    min_size: int
    token: str
    """Names the lease, so that a call that is sent twice takes one batch."""
    lease_seconds: float
    version: Stamp | None = None
    max_staleness: int | None = None
    in_groups: bool = False
    seat: Seat | None = None
    holding: list[str] = field(default_factory=list)
    """The tokens of batches that the reader will not end before this call returns."""


@dataclass(frozen=True)
class Grant:
    keys: list[Key]
    groups: list[Key | None]
    versions: list[int | None]
    pieces: dict[str, list[Piece]]


@dataclass(frozen=True)
class NotYet:
    changes: int
    """The ledger's count of changes at the time."""
    is_over: bool = False
    """The partition is finished, and nothing more will become ready for this reader."""
    failure: str | None = None
    """Why a stream that writes here has stopped."""
    may_grow: bool = True
    """Whether more rows may become ready, other than from a lease that ends."""


@dataclass(frozen=True)
class ReadyRow:
    """What a sampler knows of a row."""

    id: Key
    group: Key | None
    group_size: int
    version: int | None
    lengths: dict[str, int]
    """For each field that was asked for: a tensor's first dimension, the length of a list or a text, or 1."""


@dataclass(frozen=True)
class TaskStats:
    waiting: int
    leased: int
    done: int
    stale: int


@dataclass(frozen=True)
class QueueStats:
    """Of one partition. All but `bytes` count rows."""

    rows: int = 0
    bytes: int = 0
    lost: int = 0
    tasks: dict[str, TaskStats] = field(default_factory=dict)
