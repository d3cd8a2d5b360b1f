"""Lets tasks sleep until some state has changed."""

import asyncio
from collections.abc import Callable


class Signal:
    """Unlike a Condition it needs no lock, so plain functions can announce a change."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns whether the condition came true in time."""
        try:
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._changed.wait()
        except TimeoutError:
            return False
        return True
