"""Which prompts a trainer has had, in a form that it can save with its checkpoint."""

from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any
from uuid import uuid4

import msgspec
from msgspec.structs import replace

FORMAT = 1
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Share(msgspec.Struct, frozen=True):
    """One rank's progress. Of the first `read` prompts, it has had all of its own but `pending`."""

    rank: _Count
    world_size: Annotated[int, msgspec.Meta(ge=1)]
    read: _Count = 0
    pending: frozenset[_Count] = frozenset()
    check: str = ""
    """A hash of the last prompt that it read, if that is known."""

    def has_had(self, index: int) -> bool:
        return index < self.read and index % self.world_size == self.rank and index not in self.pending


class _Origin(msgspec.Struct, frozen=True, order=True):
    """A rank of the stream as it first started. Its prompts keep its name, whichever rank has them later."""

    rank: _Count
    world_size: Annotated[int, msgspec.Meta(ge=1)]
    name: str


class _State(msgspec.Struct):
    own: Share
    earlier: tuple[Share, ...] = ()
    """From before a restart. They count until this rank has read past them."""
    origins: tuple[_Origin, ...] = ()


class Cursor:
    def __init__(self, rank: int, world_size: int) -> None:
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must be from 0 to world_size - 1, but they are {rank} and {world_size}.")
        self.rank = rank
        self.world_size = world_size
        self._read = 0
        self._check = ""
        self._pending: set[int] = set()
        self._earlier: tuple[Share, ...] = ()
        self._fresh = _Origin(rank, world_size, uuid4().hex[:12])
        self._origins: tuple[_Origin, ...] = (self._fresh,)

    @property
    def resumed_names(self) -> list[str]:
        """The names of the streams whose state it has loaded."""
        return [origin.name for origin in self._origins if origin != self._fresh]

    def name_for(self, index: int) -> str:
        """Sets this stream's prompt apart from other streams', and is the same after any resume."""
        owners = (each for each in self._origins if index % each.world_size == each.rank)
        return next(owners, self._fresh).name

    def advance(self, check: str) -> int | None:
        """Notes the source's next prompt. Returns its index if this rank is to sample it."""
        index = self._read
        if any(share.read == index + 1 and share.check not in (check, "") for share in self._earlier):
            raise ValueError(
                f"Prompt {index} is not the one that the saved stream had there. To resume, give the same "
                "prompts in the same order, from the first."
            )
        self._read, self._check = index + 1, check
        is_new = index % self.world_size == self.rank and not self.had(index)
        self._earlier = tuple(share for share in self._earlier if share.read > self._read)
        if is_new:
            self._pending.add(index)
        return index if is_new else None

    def finish(self, index: int) -> None:
        self._pending.discard(index)

    def reopen(self, index: int) -> None:
        self._pending.add(index)

    def had(self, index: int) -> bool:
        """Returns whether the loaded state counts this prompt, which has not been read past, as had."""
        return any(each.has_had(index) for each in self._earlier)

    def include(self, indices: Set[int]) -> None:
        """Counts these prompts as had, besides those of the loaded state."""
        if new := {index for index in indices if not self.had(index)}:
            read = max(new) + 1
            pending = frozenset(index for index in range(read) if index not in new and not self.had(index))
            self._earlier = (*self._earlier, Share(0, 1, read, pending))

    def forget(self, indices: Set[int]) -> None:
        """Counts these prompts as not had, whatever the loaded state says."""
        self._earlier = tuple(replace(each, pending=each.pending | indices) for each in self._earlier)

    def end(self) -> None:
        if self._earlier:
            read = max(share.read for share in self._earlier)
            raise ValueError(f"The saved stream had read {read} prompts, but these end after {self._read}.")

    def state_dict(self) -> dict[str, Any]:
        own = Share(self.rank, self.world_size, self._read, frozenset(self._pending), self._check)
        state = _State(own, self._earlier, self._origins)
        plain = msgspec.json.decode(msgspec.json.encode(state, order="deterministic"))
        return {"format": FORMAT, **plain}

    def load(self, saved: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        states = [_read_state(each) for each in ([saved] if isinstance(saved, Mapping) else saved)]
        ranks = {(state.own.rank, state.own.world_size) for state in states}
        before = max((world_size for _, world_size in ranks), default=1)
        has_all = len(ranks) == before and all(rank < size == before for rank, size in ranks)
        if (self.rank, self.world_size) not in ranks and not has_all:
            raise ValueError(
                f"This is rank {self.rank} of {self.world_size}. Give it its own state, or a list of the "
                f"states of all {before} earlier ranks."
            )
        self._earlier = tuple(
            {share for state in states for share in (state.own, *state.earlier) if share.read}
        )
        self._origins = tuple(sorted({each for state in states for each in state.origins})) or self._origins


def _read_state(saved: object) -> _State:
    stamp = saved.get("format") if isinstance(saved, Mapping) else None
    if isinstance(stamp, int) and stamp > FORMAT:
        raise ValueError(f"The stream's state has format {stamp}, which needs a newer Rollout Fleet.")
    try:
        return msgspec.convert(saved, _State)
    except msgspec.ValidationError as error:
        raise ValueError(f"This is not what a stream's state_dict() returns: {error}.") from None
