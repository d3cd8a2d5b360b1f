"""The events of a run under faults. Several processes append them to one file, which the checker reads."""

import time

import msgspec

from rollout_fleet import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase


class Event(msgspec.Struct, tag=True, kw_only=True):
    at: float = msgspec.field(default_factory=time.monotonic)


class Fault(Event):
    name: str


class Published(Event):
    """A trainer is about to publish this version. No two versions of a run have the same number."""

    number: int
    flaw: str | None = None
    """The reason why this version must never be served, if there is one."""


class Asked(Event):
    request: int
    tokens: int
    seconds: float


class Answered(Event):
    request: int
    error: str | None = None
    finish_reason: str | None = None
    token_ids: list[int] = []
    logprobs: list[float] = []
    versions: list[WeightVersion] = []
    oldest_version: WeightVersion | None = None


class Serving(Event):
    """An agent's status names another version, or none while its replica is out of rotation."""

    replica: str
    version: WeightVersion | None


class SyncChanged(Event):
    """A sync's status has a new phase."""

    sync: str
    version: WeightVersion
    phase: SyncPhase


class Healed(Event):
    """The last fault of a round has ended. These replicas now have so many seconds to recover."""

    replicas: list[str]
    seconds: float


class Outage(Event):
    """The control plane was down from `since` until now."""

    since: float


class UnauthorizedCall(Event):
    """A call that would change the fleet was made without its token, and got this status."""

    path: str
    status: int


class History:
    def __init__(self, path):
        self._path = path
        self._events = []
        self._read = 0
        path.touch()

    def note(self, event):
        with self._path.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(event) + b"\n")

    def events(self, kind=Event):
        with self._path.open("rb") as file:
            file.seek(self._read)
            lines = file.read().rpartition(b"\n")[0]
        self._read += len(lines) + bool(lines)
        self._events += _DECODER.decode_lines(lines)
        return [event for event in self._events if isinstance(event, kind)]

    def __reduce__(self):
        return History, (self._path,)


_DECODER = msgspec.json.Decoder(
    Fault | Published | Asked | Answered | Serving | SyncChanged | Healed | Outage | UnauthorizedCall
)
