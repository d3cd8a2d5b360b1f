"""Lets tasks sleep until some state has changed."""

import asyncio
from collections.abc import Callable


class Signal:
    """A condition variable with no lock, so that a plain function can announce a change."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        """Makes every waiting task check its condition again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Waits until `condition` holds, and returns whether it did so in time."""
        try:
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._changed.wait()
        except TimeoutError:
            return False
        return True
