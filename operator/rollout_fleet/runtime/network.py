"""Every connection that a process makes or accepts, and every name that it looks up."""

import asyncio
import http.client
import socket
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

import aiohttp

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
BlockingConnection = http.client.HTTPConnection
ProtocolFactory = Callable[[], asyncio.Protocol]

_BACKLOG = 4096
"""A trainer opens a connection for each request of a batch, all at once."""
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


class Network(Protocol):
    """A source of connections. Its methods back the functions below."""

    def connector(self, idle_seconds: float) -> aiohttp.BaseConnector: ...

    def unix_connector(self, path: Path, idle_seconds: float) -> aiohttp.BaseConnector: ...

    def blocking_connection(self, host: str, port: int, timeout: float) -> BlockingConnection: ...

    async def connect(self, host: str, port: int) -> Streams: ...

    async def dial(self, protocol: ProtocolFactory, host: str, port: int) -> None: ...

    async def listen(self, accept: ProtocolFactory, host: str | None, port: int) -> asyncio.Server: ...

    def unix_listener(self, path: Path) -> socket.socket: ...

    async def listen_on(self, accept: ProtocolFactory, listener: socket.socket) -> asyncio.Server: ...

    async def resolve(self, host: str) -> set[str]: ...


class SystemNetwork:
    """The operating system's sockets and DNS."""

    def connector(self, idle_seconds: float) -> aiohttp.BaseConnector:
        # It has no limit on connections, so that a control call never queues behind open streams.
        return aiohttp.TCPConnector(limit=0, keepalive_timeout=idle_seconds, socket_factory=_keepalive_socket)

    def unix_connector(self, path: Path, idle_seconds: float) -> aiohttp.BaseConnector:
        return aiohttp.UnixConnector(str(path), limit=0, keepalive_timeout=idle_seconds)

    def blocking_connection(self, host: str, port: int, timeout: float) -> BlockingConnection:
        return http.client.HTTPConnection(host, port, timeout)

    async def connect(self, host: str, port: int) -> Streams:
        return await asyncio.open_connection(host, port)

    async def dial(self, protocol: ProtocolFactory, host: str, port: int) -> None:
        transport, _ = await asyncio.get_running_loop().create_connection(protocol, host, port)
        if not transport.is_closing():
            _keep_alive(transport.get_extra_info("socket"))

    async def listen(self, accept: ProtocolFactory, host: str | None, port: int) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(accept, host, port, backlog=_BACKLOG)

    def unix_listener(self, path: Path) -> socket.socket:
        return socket.create_server(str(path), family=socket.AF_UNIX, backlog=_BACKLOG)

    async def listen_on(self, accept: ProtocolFactory, listener: socket.socket) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(accept, sock=listener, backlog=_BACKLOG)

    async def resolve(self, host: str) -> set[str]:
        records = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return {str(address[0]) for *_, address in records}


_SYSTEM = SystemNetwork()

current: ContextVar[Network] = ContextVar("network", default=_SYSTEM)


def open_session(idle_seconds: float = 3, *, use_proxy: bool = False) -> aiohttp.ClientSession:
    """Returns an HTTP session that waits for a response for as long as the server's machine is alive.

    It closes a connection that has been idle for `idle_seconds`. That must happen before the server closes
    it, which would race with a new request; vLLM does so after 5 s. With `use_proxy` it follows the
    environment's proxy variables.
    """
    return aiohttp.ClientSession(
        connector=current.get().connector(idle_seconds),
        timeout=aiohttp.ClientTimeout(sock_connect=5),
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=use_proxy,
    )


def open_unix_session(path: Path, idle_seconds: float = 3) -> aiohttp.ClientSession:
    """Returns an HTTP session whose requests all go to the Unix socket at `path`, whatever their URL."""
    return aiohttp.ClientSession(
        connector=current.get().unix_connector(path, idle_seconds),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def blocking_connection(host: str, port: int, timeout: float) -> BlockingConnection:
    """Returns an HTTP connection for a worker thread, whose bytes never pass through the event loop."""
    return current.get().blocking_connection(host, port, timeout)


async def connect(host: str, port: int) -> Streams:
    """Opens a plain TCP connection."""
    return await current.get().connect(host, port)


async def dial(protocol: ProtocolFactory, host: str, port: int) -> None:
    """Opens a TCP connection for a new `protocol`. It lasts for as long as the peer's machine is alive."""
    await current.get().dial(protocol, host, port)


async def listen(accept: ProtocolFactory, host: str | None, port: int) -> asyncio.Server:
    """Gives each connection to a new protocol from `accept`. Without `host` it listens on every address."""
    return await current.get().listen(accept, host, port)


def tcp_listener(host: str, port: int = 0) -> socket.socket:
    """Returns a socket that listens at this address. Without `port`, the system picks a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


def unix_listener(path: Path) -> socket.socket:
    """Returns a socket that listens at `path`. Only those who may enter its folder can connect."""
    return current.get().unix_listener(path)


def inherited_listener(descriptor: str) -> socket.socket:
    """Returns the listening socket that the parent process has left open under this file descriptor."""
    return socket.socket(fileno=int(descriptor))


async def listen_on(accept: ProtocolFactory, listener: socket.socket) -> asyncio.Server:
    """Like `listen`, on a socket that already listens."""
    return await current.get().listen_on(accept, listener)


async def listen_for_streams(
    accept: Callable[[asyncio.StreamReader, asyncio.StreamWriter], None], host: str | None, port: int
) -> asyncio.Server:
    """Calls `accept` with the two streams of each plain TCP connection."""
    return await listen(lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), accept), host, port)


def tcp_ports(server: asyncio.Server) -> set[int]:
    """Returns the ports on which a server listens. A server on a Unix socket has none."""
    return {each.getsockname()[1] for each in server.sockets if each.family != socket.AF_UNIX}


async def resolve(host: str) -> set[str]:
    """Returns the addresses that DNS has for `host`, or raises `socket.gaierror`."""
    return await current.get().resolve(host)


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, *_ = address
    connection = socket.socket(family, kind, protocol)
    _keep_alive(connection)
    return connection


def _keep_alive(connection: socket.socket) -> None:
    """Makes a connection fail within 30 s of its peer's death.

    No timeout can do that: a response may rightly take an hour, and a node that dies closes nothing.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_KEEPALIVE.items():
        if hasattr(socket, name):  # macOS and Windows lack some
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
