"""Which prompts a trainer has consumed, as plain data that it can save with its checkpoint.

Prompt number `index` belongs to the rank `index % world_size`. A restart may change the number of ranks, so a
cursor keeps the progress of all earlier ranks until it has read past them. The structs are a stored format.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from rollout_fleet.runtime import randomness

FORMAT = 1
_Count = Annotated[int, msgspec.Meta(ge=0)]
_WorldSize = Annotated[int, msgspec.Meta(ge=1)]


class _RankProgress(msgspec.Struct, frozen=True):
    """One rank has consumed all its own prompts among the first `read`, except for those `pending`."""

    rank: _Count
    world_size: _WorldSize
    read: _Count = 0
    pending: frozenset[_Count] = frozenset()
    fingerprint: str = msgspec.field(default="", name="check")
    """A hash of the last prompt that it read, if that is known."""

    def has_consumed(self, index: int) -> bool:
        return index < self.read and index % self.world_size == self.rank and index not in self.pending


class _Origin(msgspec.Struct, frozen=True, order=True):
    """A rank of the stream as it first started. Its prompts keep its name, whichever rank has them later."""

    rank: _Count
    world_size: _WorldSize
    name: str


class _State(msgspec.Struct):
    own: _RankProgress
    earlier: tuple[_RankProgress, ...] = ()
    """The progress of the ranks from before a restart."""
    origins: tuple[_Origin, ...] = ()


class Cursor:
    """One rank's position in the prompts."""

    def __init__(self, rank: int, world_size: int) -> None:
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must be from 0 to world_size - 1, but they are {rank} and {world_size}.")
        self.rank = rank
        self.world_size = world_size
        self._read = 0
        self._fingerprint = ""
        self._pending: set[int] = set()
        self._earlier: tuple[_RankProgress, ...] = ()
        self._own_origin = _Origin(rank, world_size, randomness.token_hex(6))
        self._origins: tuple[_Origin, ...] = (self._own_origin,)

    @property
    def resumed_names(self) -> list[str]:
        """The names of the streams whose state it has loaded."""
        return [origin.name for origin in self._origins if origin != self._own_origin]

    def name_for(self, index: int) -> str:
        """Returns a name that sets this stream's prompt apart from other streams', and survives a resume."""
        owners = (origin for origin in self._origins if index % origin.world_size == origin.rank)
        return next(owners, self._own_origin).name

    def advance(self, fingerprint: str) -> int | None:
        """Counts the source's next prompt as read. Returns its index if this rank is to sample it."""
        index = self._read
        for earlier in self._earlier:
            if earlier.read == index + 1 and earlier.fingerprint not in (fingerprint, ""):
                raise ValueError(
                    f"Prompt {index} is not the one that the saved stream had there. To resume, give the "
                    "same prompts in the same order, from the first."
                )
        is_to_sample = index % self.world_size == self.rank and not self.was_consumed(index)
        self._read = index + 1
        self._fingerprint = fingerprint
        self._earlier = tuple(earlier for earlier in self._earlier if earlier.read > self._read)
        if not is_to_sample:
            return None
        self._pending.add(index)
        return index

    def finish(self, index: int) -> None:
        """Counts a prompt that was read as consumed."""
        self._pending.discard(index)

    def reopen(self, index: int) -> None:
        """Undoes `finish`."""
        self._pending.add(index)

    def was_consumed(self, index: int) -> bool:
        """Returns whether the loaded state counts this prompt, which is yet to be read, as consumed."""
        return any(earlier.has_consumed(index) for earlier in self._earlier)

    def mark_consumed(self, indices: Set[int]) -> None:
        """Adds these prompts to those that the loaded state counts as consumed."""
        new = {index for index in indices if not self.was_consumed(index)}
        if new:
            read = max(new) + 1
            pending = frozenset(each for each in range(read) if not (each in new or self.was_consumed(each)))
            self._earlier = (*self._earlier, _RankProgress(rank=0, world_size=1, read=read, pending=pending))

    def mark_unconsumed(self, indices: Set[int]) -> None:
        """Has these prompts sampled again, whatever the loaded state says."""
        self._earlier = tuple(replace(each, pending=each.pending | indices) for each in self._earlier)

    def check_end(self) -> None:
        """Raises if the source has ended before the point that the loaded state had reached."""
        if self._earlier:
            read = max(earlier.read for earlier in self._earlier)
            raise ValueError(f"The saved stream had read {read} prompts, but these end after {self._read}.")

    def state_dict(self) -> dict[str, Any]:
        own = _RankProgress(
            self.rank, self.world_size, self._read, frozenset(self._pending), self._fingerprint
        )
        state = _State(own, self._earlier, self._origins)
        plain = msgspec.json.decode(msgspec.json.encode(state, order="deterministic"))
        return {"format": FORMAT, **plain}

    def load(self, saved: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Takes this rank's own state, or the states of all earlier ranks if their number has changed."""
        states = [_read_state(each) for each in ([saved] if isinstance(saved, Mapping) else saved)]
        self._check_covers_own_prompts(states)
        progress = {each for state in states for each in (state.own, *state.earlier)}
        self._earlier = tuple(each for each in progress if each.read)
        if origins := {origin for state in states for origin in state.origins}:
            self._origins = tuple(sorted(origins))

    def _check_covers_own_prompts(self, states: list[_State]) -> None:
        ranks = {(state.own.rank, state.own.world_size) for state in states}
        size_before = max((world_size for _, world_size in ranks), default=1)
        has_all = len(ranks) == size_before and all(rank < size == size_before for rank, size in ranks)
        if (self.rank, self.world_size) not in ranks and not has_all:
            raise ValueError(
                f"This is rank {self.rank} of {self.world_size}. Give it its own state, or a list of the "
                f"states of all {size_before} earlier ranks."
            )


def _read_state(saved: object) -> _State:
    stored_format = saved.get("format") if isinstance(saved, Mapping) else None
    if isinstance(stored_format, int) and stored_format > FORMAT:
        raise ValueError(f"The stream's state has format {stored_format}, which needs a newer Rollout Fleet.")
    try:
        return msgspec.convert(saved, _State)
    except msgspec.ValidationError as error:
        raise ValueError(f"This is not what a stream's state_dict() returns: {error}.") from None
