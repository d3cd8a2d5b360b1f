"""A TCP relay on loopback that stands in for a network link or a Service."""

import asyncio
import contextlib
import random


class Link:
    def __init__(self, *destinations):
        """Each destination is a host and a port. A connection goes to any one that accepts it."""
        self._destinations = destinations
        self._connections = set()
        self._is_up = asyncio.Event()
        self._is_up.set()
        self.garbles = None
        """Answers to the requests that contain these bytes get their last byte flipped."""
        self.garbled = 0

    async def listen(self, host="127.0.0.1", port=0):
        self._server = await asyncio.start_server(self._accept, host, port)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://{host}:{self.port}"
        return self

    def cut(self):
        """Holds up all bytes, as when packets are dropped."""
        self._is_up.clear()

    def mend(self):
        self._is_up.set()

    def reset(self):
        for writer in self._connections:
            writer.transport.abort()

    def close(self):
        self._server.close()
        self.mend()
        self.reset()

    async def _accept(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await self._connect()
            self._connections |= {writer, far_writer}
            is_garbled = False

            def ask(data):
                nonlocal is_garbled
                is_garbled = self.garbles is not None and self.garbles in data
                return data

            def answer(data):
                if not is_garbled or data.endswith(b"\r\n\r\n"):
                    return data
                self.garbled += 1
                return data[:-1] + bytes([data[-1] ^ 1])

            await asyncio.gather(
                self._carry(reader, far_writer, ask), self._carry(far_reader, writer, answer)
            )

    async def _connect(self):
        for destination in random.sample(self._destinations, len(self._destinations)):
            with contextlib.suppress(OSError):
                return await asyncio.open_connection(*destination)
        raise ConnectionRefusedError

    async def _carry(self, reader, writer, change):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                await self._is_up.wait()
                if not writer.is_closing():
                    writer.write(change(data))
        self._connections.discard(writer)
        writer.close()
