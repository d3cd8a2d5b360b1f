"""Copies and writes one run's versions, each as a delta from the last. Methods block."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.outlets import GatewayOutlet, StoreOutlet
from rollout_fleet.client.weights_copy import WeightsCopy
from rollout_fleet.client.weights_source import Source
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.store import Contents, Published
from rollout_fleet.weights.team import Team

log = logging.getLogger("rollout_fleet")

_Retention = Callable[[], tuple[WeightVersion, int] | None]
"""The oldest version that the fleet may need and the number to leave, or None if nothing may be deleted."""


@dataclass
class _Room:
    copy: WeightsCopy
    readers: list[Future[None]] = field(default_factory=list)


class Publisher:
    """It has room for two versions: the last one written, and the next. Call `copy` and `write` in turn."""

    def __init__(
        self, outlet: StoreOutlet | GatewayOutlet, team: Team, dtypes: Mapping[str, str] | None = None
    ) -> None:
        self._outlet = outlet
        self._team = team
        self._chore_team = team.second_line()
        self._chores = ThreadPoolExecutor(1, "rollout-fleet-store")
        self._spare, self._base = _Room(WeightsCopy(dtypes)), _Room(WeightsCopy(dtypes))
        self._last: Published | None = None

    def copy(self, source: Source, probe: Probe | None = None) -> Contents:
        wait(self._spare.readers)
        self._spare.readers.clear()
        return replace(self._spare.copy.fill(source, self._team), probe=probe)

    def write(
        self, version: WeightVersion, contents: Contents, *, in_full: bool = False, keep: bool = False
    ) -> SyncSource:
        base = None if in_full else self._last
        try:
            uri, self._last = self._outlet.write(version, contents, base, self._team, keep=keep)
        except (OSError, BadWeights) as error:
            raise FleetError(f"Version {version} could not be written: {error}") from error
        self._spare, self._base = self._base, self._spare
        return SyncSource(uri=uri, digest=self._last.manifest.digest)

    def tidy(self, retention: _Retention = lambda: None) -> None:
        """Starts on a snapshot if one is due, and then on deleting. The next version waits for neither."""
        outlet, last = self._outlet, self._last
        if not isinstance(outlet, StoreOutlet) or last is None:
            return

        def prune() -> None:
            if self._team.rank == 0 and (limits := retention()):
                outlet.prune(*limits)

        shortening = self._chore("write a snapshot", lambda: outlet.shorten_chain(last, self._chore_team))
        self._base.readers.append(shortening)
        self._chore("delete old versions", prune)

    def close(self) -> None:
        self._chores.shutdown()
        self._spare = self._base = _Room(WeightsCopy())
        self._last = None

    def _chore(self, purpose: str, work: Callable[[], None]) -> Future[None]:
        """A failure loses nothing: the next version tries again."""

        def attempt() -> None:
            try:
                work()
            except Exception as error:
                log.warning("Could not %s: %s", purpose, error)

        return self._chores.submit(attempt)
