"""Saves the cause of a failed start where the kubelet picks it up for the pod's status.

vLLM logs the cause in a worker process and then ends with "see root cause above", far past the few lines of
log that the kubelet keeps.
"""

import contextlib
import logging
from pathlib import Path

from rollout_fleet.runtime.redaction import hide_secrets

_MAX_CHARACTERS = 1000


class StartupFailureHandler(logging.Handler):
    """Writes the first exception that vLLM logs to `path`, unless the engine has started by then."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.ERROR)
        self._path = path
        self._recording = True

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if self._recording and error is not None:
            self._recording = False
            cause = hide_secrets(f"{type(error).__name__}: {error}")
            self._write(" ".join(cause.split())[:_MAX_CHARACTERS])

    def started(self) -> None:
        """Clears the file and stops recording, since whatever was logged so far has not been fatal."""
        self._recording = False
        self._write("")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._path.write_text(text)
