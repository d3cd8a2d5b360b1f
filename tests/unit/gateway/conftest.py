import asyncio

import pytest


@pytest.fixture
async def hold():
    """Starts requests that go on until the test ends."""
    tasks = []

    def start(call):
        tasks.append(asyncio.ensure_future(call))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
