"""Holds back the engine's answers while weights are on trial.

Only an engine that decodes can show what its weights compute, and then the running requests decode too. No
caller may see those tokens unless the weights pass.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import aiohttp

from rollout_fleet.runtime.signal import Signal


class OutputHold:
    def __init__(self) -> None:
        self._verdicts = Signal()
        self._is_open = False
        self._is_withholding = False
        self._failures = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """The trial is passed only if the block raises nothing."""
        self._is_open = True
        try:
            yield
        except BaseException:
            self._failures += 1
            raise
        finally:
            self._is_open = False
            self._verdicts.notify()

    def withhold(self, is_wanted: bool) -> None:
        """Starts or stops holding answers back after a trial, so that a frozen fleet stays silent."""
        if is_wanted != self._is_withholding:
            self._is_withholding = is_wanted
            self._verdicts.notify()

    def watch(self) -> Callable[[], Awaitable[None]]:
        """For one request: what to await before passing on each part of its answer."""
        failures = self._failures

        async def cleared() -> None:
            if self._is_holding:
                await self._verdicts.until(lambda: not self._is_holding or self._failures != failures)
            if self._failures != failures:
                # To the caller this is a lost replica, so the request goes elsewhere.
                raise aiohttp.ClientPayloadError("The answer came from weights that failed their trial.")

        return cleared

    @property
    def _is_holding(self) -> bool:
        return self._is_open or self._is_withholding
