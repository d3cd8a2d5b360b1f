"""Copies and writes one run's versions, each as a delta from the last. Methods block."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.publish.targets import GatewayTarget, StoreTarget
from rollout_fleet.client.trainer.weights_copy import WeightsCopy
from rollout_fleet.client.trainer.weights_source import Source
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.store.process_group import ProcessGroup
from rollout_fleet.weights.store.writer import Contents, Published

log = logging.getLogger("rollout_fleet")

_Retention = Callable[[], tuple[WeightVersion, int] | None]
"""The oldest version that the fleet may need and the number to leave, or None if nothing may be deleted."""


@dataclass
class _Room:
    copy: WeightsCopy
    readers: list[Future[None]] = field(default_factory=list)
    published: Published | None = None
    """The version that the copy holds, once that is written."""


class Publisher:
    """It has room for two versions: the last one written, and the next. Call `copy` and `write` in turn."""

    def __init__(
        self,
        outlet: StoreTarget | GatewayTarget,
        process_group: ProcessGroup,
        dtypes: Mapping[str, str] | None = None,
    ) -> None:
        self._outlet = outlet
        self._process_group = process_group
        self.chore_group = process_group.duplicate()
        """For the one thread that works beside publishing: on the store, or else on refilling the fleet."""
        self._chores = ThreadPoolExecutor(1, "rollout-fleet-store")
        self._spare, self._base = _Room(WeightsCopy(dtypes)), _Room(WeightsCopy(dtypes))
        self._copying = threading.Lock()

    def copy(self, source: Source, probe: Probe | None = None) -> Contents:
        wait(self._spare.readers)
        self._spare.readers.clear()
        with self._copying:
            self._spare.published = None
            return replace(self._spare.copy.fill(source, self._process_group), probe=probe)

    def write(
        self, version: WeightVersion, contents: Contents, *, in_full: bool = False, keep: bool = False
    ) -> SyncSource:
        base = None if in_full else self._base.published
        uri, published = self._write(version, contents, base, self._process_group, keep=keep)
        self._spare.published = published
        self._spare, self._base = self._base, self._spare
        return SyncSource(uri=uri, digest=published.manifest.digest)

    def resend(self, version: WeightVersion) -> bool | None:
        """Writes one of the two versions in memory again, in full.

        Returns False if it is neither, and None if some rank is taking a copy, so that it must be retried.
        """
        # Waiting for a copy here could deadlock with a rank whose copy waits for this call.
        is_free = self._copying.acquire(blocking=False)
        try:
            if not all(self.chore_group.all_gather(lambda: is_free, bool)):
                return None
            held = (room.published for room in (self._base, self._spare))
            found = next((each for each in held if each and each.manifest.name == version), None)
            if not all(self.chore_group.all_gather(lambda: found is not None, bool)):
                return False
            assert found
            self._write(version, found.contents, None, self.chore_group, keep=False)
            return True
        finally:
            if is_free:
                self._copying.release()

    def tidy(
        self, retention: _Retention = lambda: None, find_pinned: Callable[[], Iterable[str]] = list
    ) -> None:
        """Starts on a snapshot if one is due, and then on deleting. The next version waits for neither."""
        outlet, last = self._outlet, self._base.published
        if not isinstance(outlet, StoreTarget) or last is None:
            return

        def prune() -> None:
            if self._process_group.rank == 0 and (limits := retention()):
                outlet.prune(*limits, find_pinned)

        shortening = self._chore("write a snapshot", lambda: outlet.shorten_chain(last, self.chore_group))
        self._base.readers.append(shortening)
        self._chore("delete old versions", prune)

    def close(self) -> None:
        self._chores.shutdown()
        self._spare = self._base = _Room(WeightsCopy())

    def _write(
        self,
        version: WeightVersion,
        contents: Contents,
        base: Published | None,
        process_group: ProcessGroup,
        *,
        keep: bool,
    ) -> tuple[str, Published]:
        try:
            return self._outlet.write(version, contents, base, process_group, keep=keep)
        except (OSError, BadWeights) as error:
            raise FleetError(f"Version {version} could not be written: {error}") from error

    def _chore(self, purpose: str, work: Callable[[], None]) -> Future[None]:
        """A failure loses nothing: the next version tries again."""

        def attempt() -> None:
            try:
                work()
            except Exception as error:
                log.warning("Could not %s: %s", purpose, error)

        return self._chores.submit(attempt)
