"""The `Network` of one simulated process. Real aiohttp clients and servers talk over its sockets."""

import asyncio
import contextlib
import errno
import http.client
import io
import os
import socket
from types import SimpleNamespace

import aiohttp
from aiohttp.client_proto import ResponseHandler

from tests.faults.simulation.machine.network import Message
from tests.faults.simulation.machine.sockets import Socket

_LOOPBACK = "127.0.0.1"


class HostNetwork:
    """It closes the process's sockets when that ends, as the kernel would."""

    def __init__(self, network, process):
        self._network = network
        self._process = process
        self._listeners = []
        process.on_exit.append(self._close_all)

    def connector(self, idle_seconds):
        return _Connector(self, idle_seconds)

    def unix_connector(self, path, idle_seconds):
        return _Connector(self, idle_seconds, (_LOOPBACK, str(path)))

    def unix_listener(self, path):
        """A Unix socket is a port on loopback that has the path for its number."""
        os.mknod(path)
        return contextlib.nullcontext(str(path))

    async def listen_on(self, accept, listener):
        return await self.listen(accept, None, listener)

    def blocking_connection(self, host, port, timeout):
        connection = http.client.HTTPConnection(host, port, timeout)
        stream = _BlockingStream(self._network.loop, timeout)
        connection.connect = lambda: setattr(connection, "sock", stream.open(self.connect(host, port)))
        return connection

    async def connect(self, host, port):
        reader = asyncio.StreamReader()
        transport = await self.open(protocol := asyncio.StreamReaderProtocol(reader), host, port)
        return reader, asyncio.StreamWriter(transport, protocol, reader, self._network.loop)

    async def dial(self, protocol, host, port):
        await self.open(protocol(), host, port)

    async def listen(self, accept, host, port):
        network, process = self._network, self._process

        def accept_socket(client):
            server = Socket(network, process.host, process.context)
            client.peer, server.peer = server, client
            network.loop.call_soon(lambda: server.attach(accept()), context=process.context)

        def close():
            if process.host.listeners.get(port) is accept_socket:
                del process.host.listeners[port]

        process.host.listeners[port] = accept_socket
        self._listeners.append(listener := SimpleNamespace(close=close, sockets=()))
        return listener

    async def resolve(self, host):
        if host in self._network.hosts or host == _LOOPBACK:
            return {host}
        if host not in self._network.names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return {each.address for each in self._network.names[host]()}

    async def open(self, protocol, name, port):
        """Returns the socket of a new connection. It waits for ever for a host that cannot be reached."""
        network, process = self._network, self._process
        addresses = sorted(await self.resolve(name))
        address = network.chaos.random.choice(addresses) if addresses else _LOOPBACK
        host = network.hosts.get(address, process.host)

        reached = asyncio.Event()
        if not host.is_gone:
            network.send(Message(process.host, host, reached.set, process.context))
        await reached.wait()
        if port not in host.listeners:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        client = Socket(network, process.host, process.context, port)
        host.listeners[port](client)
        client.attach(protocol)
        return client

    def _close_all(self):
        for listener in self._listeners:
            listener.close()
        for each in list(self._network.sockets):
            if each.context is self._process.context:
                each.close()


class _NumberedHandler(ResponseHandler):
    """aiohttp closes a set of these, whose order must not depend on their addresses."""

    def __init__(self, loop):
        super().__init__(loop)
        self._number = next(loop.numbers)

    def __hash__(self):
        return self._number


class _Connector(aiohttp.BaseConnector):
    def __init__(self, host_network, idle_seconds, address=None):
        super().__init__(limit=0, keepalive_timeout=idle_seconds)
        self._host_network = host_network
        self._address = address

    async def _create_connection(self, request, traces, timeout):
        handler = _NumberedHandler(self._loop)
        try:
            async with asyncio.timeout(timeout.sock_connect):
                await self._host_network.open(
                    handler, *(self._address or (request.url.host, request.url.port))
                )
        except TimeoutError:
            raise
        except OSError as error:
            raise aiohttp.ClientConnectorError(request.connection_key, error) from error
        return handler


class _BlockingStream(io.RawIOBase):
    """As much of a socket as `http.client` uses, for a simulated thread."""

    def __init__(self, loop, timeout):
        self._loop = loop
        self._timeout = timeout

    def open(self, connecting):
        self._reader, self._writer = self._wait_for(connecting)
        return SimpleNamespace(
            sendall=self._writer.write, makefile=lambda _: io.BufferedReader(self), close=self._writer.close
        )

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self._wait_for(self._reader.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def close(self):
        pass  # each response closes its file, and the connection goes on

    def _wait_for(self, call):
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(call, self._timeout), self._loop).result()
