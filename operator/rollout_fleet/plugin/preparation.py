"""Finds the edits for a swap on a thread of its own, since a call from the agent holds up decoding."""

import logging
import threading
from collections.abc import Sequence

from safetensors import safe_open

from rollout_fleet.plugin.in_place import Edit, Placement, find_edits

log = logging.getLogger("vllm.rollout_fleet")


class Preparation:
    """Its edits hold only until the parameters are next written."""

    def __init__(self, job: str, placements: Sequence[Placement], digest: str, path: str) -> None:
        self.job = job
        self.digest = digest
        self.edits: list[Edit] | None = None
        """None if the weights must be reloaded."""
        self.difference: str | None = None
        """In words, how the parameters were seen to differ from the weights."""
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
            with safe_open(path, framework="pt") as file:
                self.edits = find_edits(placements, file.get_tensor, self._stop)
            if self.edits is None:
                self.difference = "many parameters differ from the checkpoint"
            elif self.edits:
                self.difference = f"parameter {self.edits[0].parameter} differs from the checkpoint"
        except Exception as error:  # nothing was written, and the reload reports any fault that lasts
            log.warning("Could not compare the live parameters", exc_info=True)
            self.error = f"{type(error).__name__}: {error}"
