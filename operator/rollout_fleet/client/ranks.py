"""The ranks of a sharded trainer, as a team."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from rollout_fleet.client.errors import Fenced, FleetError, ReplicaGone, Unavailable
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.team import Team

T = TypeVar("T")

_WAIT = timedelta(hours=2)
"""Longer than a fleet may take to start. A rank that dies is noticed at once, by its closed connection."""
_ERRORS = (Fenced, ReplicaGone, Unavailable, FleetError, BadWeights, TypeError, ValueError, OSError)


class _Outcome(msgspec.Struct):
    result: msgspec.Raw = msgspec.Raw()
    error: tuple[int, str] | None = None
    """A place in `_ERRORS`, and the message."""


class Ranks(Team):
    """It has a gloo group of its own, so that its calls never mix with those of training."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            raise ValueError("A collective run needs torch.distributed. Call init_process_group() first.")
        self._group = dist.new_group(backend="gloo", timeout=_WAIT)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def each(self, work: Callable[[], T], kind: Any = None) -> list[T]:
        """If several ranks fail, all raise the lowest one's error, so that they all react alike."""
        failure = None
        try:
            outcome = _Outcome(msgspec.Raw(msgspec.msgpack.encode(work())))
        except Exception as error:
            failure = error
            place = next((place for place, each in enumerate(_ERRORS) if isinstance(error, each)), None)
            told = (_ERRORS.index(FleetError), repr(error)) if place is None else (place, str(error))
            outcome = _Outcome(msgspec.Raw(msgspec.msgpack.encode(None)), told)
        outcomes = self._gather(outcome)
        for rank, each in enumerate(outcomes):
            if failure and rank == self.rank:
                raise failure
            if each.error:
                raise _ERRORS[each.error[0]](f"On rank {rank}: {each.error[1]}") from failure
        return [msgspec.msgpack.decode(each.result, type=kind) for each in outcomes]

    def second_line(self) -> "Ranks":
        return Ranks()

    def _gather(self, outcome: _Outcome) -> list[_Outcome]:
        """torch's own exchange of objects would use pickle."""
        data = bytearray(msgspec.msgpack.encode(outcome))
        try:
            lengths = self._all_gather(torch.tensor([len(data)], device="cpu")).flatten().tolist()
            padded = torch.frombuffer(data.ljust(max(lengths)), dtype=torch.uint8)
            rows = self._all_gather(padded).numpy()
        except (RuntimeError, ValueError) as error:
            raise FleetError(
                f"Lost touch with another rank: {error}. If none has died, call fleet.close() on all of them "
                "before destroy_process_group()."
            ) from error
        return [
            msgspec.msgpack.decode(row[:length].tobytes(), type=_Outcome)
            for row, length in zip(rows, lengths, strict=True)
        ]

    def _all_gather(self, own: torch.Tensor) -> torch.Tensor:
        rows = own.new_empty(self.size, len(own))
        dist.all_gather(list(rows), own, group=self._group)
        return rows
