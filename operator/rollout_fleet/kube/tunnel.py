"""Forwards a port on loopback to a pod through the API server, as `kubectl port-forward` does."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Self

import aiohttp

from rollout_fleet.kube.errors import KubeError
from rollout_fleet.runtime import network

log = logging.getLogger("rollout_fleet")

Socket = aiohttp.ClientWebSocketResponse
_DATA = b"\0"
"""The number of the data channel, with which its messages start. The other channel carries errors."""
_READ_BYTES = 2**16


class Tunnel:
    """A forwarded port. Each connection gets a WebSocket of its own, so it may reach another pod."""

    def __init__(self, open_socket: Callable[[], Awaitable[Socket]]) -> None:
        self._open_socket = open_socket
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self) -> Self:
        """Starts to listen. It first tries the pod, since a later connection cannot raise KubeError."""
        await (await self._open_socket()).close()
        self._server = await network.listen_for_streams(self._accept, "127.0.0.1", 0)
        self.port: int = self._server.sockets[0].getsockname()[1]
        return self

    async def close(self) -> None:
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._carry(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                async with await self._open_socket() as socket, asyncio.TaskGroup() as tasks:
                    sending = tasks.create_task(_send(reader, socket))
                    await _receive(socket, writer)
                    sending.cancel()
            except* (KubeError, aiohttp.ClientError, ConnectionError) as errors:
                log.debug("A forwarded connection broke: %s", errors.exceptions[0])


async def _send(reader: asyncio.StreamReader, socket: Socket) -> None:
    while data := await reader.read(_READ_BYTES):
        await socket.send_bytes(_DATA + data)
    await socket.close()


async def _receive(socket: Socket, writer: asyncio.StreamWriter) -> None:
    greeted: set[bytes] = set()
    async for message in socket:
        if message.type is not aiohttp.WSMsgType.BINARY:
            return
        channel, data = message.data[:1], message.data[1:]
        if channel not in greeted:
            greeted.add(channel)  # A channel's first message only repeats the port.
        elif channel != _DATA:
            raise ConnectionError(data.decode(errors="replace"))
        else:
            writer.write(data)
            await writer.drain()
