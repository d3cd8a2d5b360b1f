"""Work that only reads the parameters. It has a thread of its own, since a call holds up decoding."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

from rollout_fleet.plugin.worker.staged import StagedWeights
from rollout_fleet.plugin.worker.strategies.in_place import (
    Drifted,
    Edit,
    Placement,
    find_edits,
    follow_changes,
    holds,
)

log = logging.getLogger("vllm.rollout_fleet")


class Job(ABC):
    def __init__(self, name: str, placements: Sequence[Placement], path: str) -> None:
        self.name = name
        self.drift: str | None = None
        """In words, how the parameters were seen to differ from the weights that they should hold."""
        self.error: str | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(placements, path), daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self, placements: Sequence[Placement], path: str) -> None:
        try:
            self._work(placements, StagedWeights(path))
        except Drifted as drift:
            self.drift = str(drift)
        except Exception as error:  # nothing was written, and the reload reports any fault that lasts
            log.warning("Could not compare the live parameters", exc_info=True)
            self.error = f"{type(error).__name__}: {error}"

    @abstractmethod
    def _work(self, placements: Sequence[Placement], staged: StagedWeights) -> None: ...


class Preparation(Job):
    """Finds the edits for a swap. They hold only until the parameters are next written."""

    def __init__(
        self, name: str, placements: Sequence[Placement], path: str, digest: str, held: str | None
    ) -> None:
        self.digest = digest
        self.edits: list[Edit] | None = None
        """None if the weights must be reloaded."""
        self._held = held
        super().__init__(name, placements, path)

    def _work(self, placements: Sequence[Placement], staged: StagedWeights) -> None:
        if self._held and staged.parent == self._held and all(each.is_traceable for each in placements):
            self.edits = follow_changes(placements, staged.changes, self._stop)
        else:
            self.edits = find_edits(placements, staged.tensor, self._stop)


class Audit(Job):
    """Compares every live element with the weights that are held, from where the last audit was stopped."""

    def __init__(self, name: str, placements: Sequence[Placement], path: str, reached: int) -> None:
        self.reached = reached
        super().__init__(name, placements, path)

    def _work(self, placements: Sequence[Placement], staged: StagedWeights) -> None:
        for placement in placements[self.reached :]:
            if self._stop.is_set():
                return
            if not holds(placement, staged.tensor(placement.tensor)):
                raise Drifted(f"parameter {placement.parameter} differs from the checkpoint")
            self.reached += 1
        self.reached = 0
