"""Tells a stopping server when it can exit without costing any caller a request or a response."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from rollout_fleet.runtime import clock

_IDLE_SECONDS = 6
"""How long a stopping server keeps idle connections. OpenAI's client, like many, reuses one for 5 s."""
_POLL_SECONDS = 0.05
_TCP_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))


class ConnectionDrain:
    """Lets the callers close their own keep-alive connections, by telling each to in its next response.

    If the server closed one first, a request that was already on its way over it would fail.
    """

    def __init__(self, app: web.Application) -> None:
        self._is_draining = False
        self._requests: set[asyncio.Task[Any]] = set()
        app.middlewares.insert(0, self._track)
        app.on_response_prepare.append(self._ask_to_close)

    async def run(self, server: web.Server, ports: Collection[int]) -> None:
        """Returns once every response from `ports` has arrived, and no connection is left but idle ones."""
        self._is_draining = True
        busy_at = clock.monotonic()
        while True:
            if self._requests or any(_has_unacknowledged_bytes(port) for port in ports):
                busy_at = clock.monotonic()
            elif not server.connections or clock.monotonic() >= busy_at + _IDLE_SECONDS:
                return
            await asyncio.sleep(_POLL_SECONDS)

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if task := asyncio.current_task():  # it outlasts the handler, until the response is written
            self._requests.add(task)
            task.add_done_callback(self._requests.discard)
        return await handler(request)

    async def _ask_to_close(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._is_draining:
            response.headers["Connection"] = "close"
            response.force_close()


def _has_unacknowledged_bytes(port: int) -> bool:
    """Returns whether the kernel still holds bytes for a caller of this local port.

    The kernel takes megabytes of a response that its caller has yet to read. It goes on sending them after
    the process has exited, but a pod's network ends with its processes. The kernel's tables also list the
    connections that the server has already closed, which no socket could be asked about.
    """
    for table in _TCP_TABLES:
        with suppress(FileNotFoundError):  # IPv6 may be off, and only Linux has the tables
            for row in table.read_text().splitlines()[1:]:
                _, local_address, _, _, queues, *_ = row.split()
                send_queue, _ = queues.split(":")
                if local_address.endswith(f":{port:04X}") and int(send_queue, 16):
                    return True
    return False
