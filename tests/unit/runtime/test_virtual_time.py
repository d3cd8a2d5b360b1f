"""The virtual clock that other tests rely on."""

import asyncio
import sys
import threading
import time

import pytest
from aiohttp import web

from rollout_fleet.runtime import clock, threads

pytestmark = pytest.mark.virtual_time


async def test_a_day_passes_at_once_on_every_clock():
    began, unix = clock.monotonic(), clock.time()
    await asyncio.sleep(86_400)
    assert clock.monotonic() - began == pytest.approx(86_400)
    assert clock.time() - unix == pytest.approx(86_400)


async def test_a_stalled_process_fires_no_timeout():
    async with asyncio.timeout(0.001):
        time.sleep(0.02)
        await asyncio.sleep(0.0005)


async def test_no_time_passes_while_bytes_are_on_their_way(rig):
    async def echo(request):
        return web.Response(body=await request.read())

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/", echo)
    url, began = (await rig.serve(app)).url, clock.monotonic()
    async with asyncio.timeout(60):
        for size in (1, 2**19) * 50:
            async with rig.session.post(url, data=bytes(size)) as response:
                assert len(await response.read()) == size
    assert clock.monotonic() == began


async def test_the_clock_does_not_skip_while_a_thread_works():
    async with asyncio.timeout(60):
        await asyncio.to_thread(time.sleep, 0.02)
        with threads.pool(1, "test") as pool:
            for _ in range(200):
                await threads.run_on(pool, time.sleep, 0)
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        threads.start(lambda: (time.sleep(0.02), loop.call_soon_threadsafe(done.set)), "test", daemon=True)
        await done.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a thread is running")
async def test_a_slow_computation_on_a_thread_fires_no_timeout():
    def compute():
        done_at = time.thread_time() + 0.3
        while time.thread_time() < done_at:
            pass

    async with asyncio.timeout(0.02):
        await threads.run(compute)


async def test_a_timer_can_release_a_thread_that_is_blocked():
    released = threading.Event()
    asyncio.get_running_loop().call_later(0.01, released.set)

    assert await threads.run(released.wait, 60)


async def test_a_thread_sleeps_on_the_virtual_clock():
    began = clock.monotonic()
    await threads.run(clock.sleep, 3600)
    assert clock.monotonic() - began == pytest.approx(3600, abs=60)


def test_a_test_without_a_loop_sleeps_on_it_too():
    began = clock.monotonic()
    clock.sleep(3600)
    assert clock.monotonic() - began == 3600


async def test_a_fleet_serves_after_an_idle_minute(fleet):
    await asyncio.sleep(60)
    assert await fleet.generate([[1, 2, 3]], max_tokens=2)
