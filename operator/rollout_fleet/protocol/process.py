"""How the operator, the bridge, the agent and the gateway run as processes."""

import asyncio
import gc
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager

import uvloop
from aiohttp import web

from rollout_fleet.protocol.http import TOKEN_VARIABLE, build_server
from rollout_fleet.protocol.open_files import allow_open_files


def token_from_environment() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        raise SystemExit(f"{TOKEN_VARIABLE} is empty. Set it to the fleet's token.")
    return token


def collect_garbage_seldom() -> None:
    """For a process with many links and no large buffers. By default that takes a third of its time."""
    gc.freeze()
    gc.set_threshold(50_000)


def serve(
    app: web.Application | Awaitable[web.Application], host: str | None, port: int, shutdown_seconds: float
) -> None:
    """Serves until SIGTERM. A handler is cancelled when its caller leaves, which frees the engine's slot."""
    allow_open_files(2**20)
    web.run_app(
        app,
        host=host,
        port=port,
        loop=uvloop.new_event_loop(),
        handler_cancellation=True,
        shutdown_timeout=shutdown_seconds,
        backlog=4096,
        access_log=None,
        print=None,
    )


@asynccontextmanager
async def serving_page(
    path: str, render: Callable[[], web.Response], host: str | None, port: int | None
) -> AsyncIterator[None]:
    """On a port that has no other route. Without `port` it does nothing."""

    async def answer(_: web.Request) -> web.Response:
        return render()

    app = build_server()
    app.router.add_get(path, answer)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        if port:
            await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()


@asynccontextmanager
async def essential_task(loop: Coroutine[None, None, None]) -> AsyncIterator[None]:
    """Runs an endless loop beside the server. If it breaks, the process exits so that it is restarted."""

    def exit_if_broken(task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            logging.getLogger(__name__).critical("An essential loop ended", exc_info=task.exception())
            raise SystemExit(1)

    task = asyncio.create_task(loop)
    task.add_done_callback(exit_if_broken)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
