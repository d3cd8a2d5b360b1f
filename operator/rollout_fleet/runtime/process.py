"""How the operator, the bridge, the agent and the gateway run as processes."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import uvloop
from aiohttp import web

from rollout_fleet.protocol.http import TOKEN_VARIABLE
from rollout_fleet.runtime import network
from rollout_fleet.runtime.http.drain import ConnectionDrain
from rollout_fleet.runtime.open_files import allow_open_files


def token_from_environment() -> str:
    """Returns the fleet's token, and ends the process if it has none."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        raise SystemExit(f"{TOKEN_VARIABLE} is empty. Set it to the fleet's token.")
    return token


def collect_garbage_seldom() -> None:
    """Makes garbage collection rare, which otherwise takes a third of a process with many connections.

    It suits only a process with no large buffers, since those in reference cycles now live longer.
    """
    gc.freeze()
    gc.set_threshold(50_000)


def serve(
    app: web.Application | Awaitable[web.Application],
    host: str | None,
    port: int,
    shutdown_seconds: float,
    listener: socket.socket | None = None,
) -> None:
    """Serves until SIGTERM, and then gives open requests `shutdown_seconds` to finish.

    A `listener` takes the place of `host` and `port`.
    """
    allow_open_files(2**20)
    if listener:
        uvloop.run(_serve(app, partial(network.listen_on, listener=listener), shutdown_seconds))
    else:
        uvloop.run(_serve(app, partial(network.listen, host=host, port=port), shutdown_seconds))


async def _serve(
    app: web.Application | Awaitable[web.Application],
    listen: Callable[[network.ProtocolFactory], Awaitable[asyncio.Server]],
    shutdown_seconds: float,
) -> None:
    app = app if isinstance(app, web.Application) else await app
    drain = ConnectionDrain(app)
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    # A handler is cancelled when its caller leaves, which frees the engine's slot.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    try:
        assert runner.server
        with closing(await listen(runner.server)) as listener:
            ports = network.tcp_ports(listener)
            await stopping.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(drain.run(runner.server, ports), shutdown_seconds)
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
