"""Holds back the engine's answers while the output of new weights is being checked.

Only an engine that decodes can show what its weights compute, and then the running requests decode too. No
caller may see those tokens unless the weights pass.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import aiohttp

from rollout_fleet.runtime.signal import Signal


class OutputHold:
    def __init__(self) -> None:
        self._changes = Signal()
        self._is_checking = False
        self._is_withholding = False
        self._failed_checks = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Holds answers back until the block ends. If it raises, the answers under way are broken off."""
        self._is_checking = True
        try:
            yield
        except BaseException:
            self._failed_checks += 1
            raise
        finally:
            self._is_checking = False
            self._changes.notify()

    def withhold(self, is_wanted: bool) -> None:
        """Starts or stops holding answers back after a check, so that a frozen fleet stays silent."""
        if is_wanted != self._is_withholding:
            self._is_withholding = is_wanted
            self._changes.notify()

    def watch(self) -> Callable[[], Awaitable[None]]:
        """Returns what one request must await before it passes on each part of its answer."""
        failed_before = self._failed_checks

        def has_failed() -> bool:
            return self._failed_checks != failed_before

        async def wait_for_clearance() -> None:
            if self._is_holding:
                await self._changes.until(lambda: not self._is_holding or has_failed())
            if has_failed():
                # To the gateway this is a lost replica, so it sends the request elsewhere.
                raise aiohttp.ClientPayloadError("The answer came from weights that failed their check.")

        return wait_for_clearance

    @property
    def _is_holding(self) -> bool:
        return self._is_checking or self._is_withholding
