"""Every connection that a process makes or takes."""

import socket

import aiohttp

_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


def _probed_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """An answer may rightly take an hour, and a node that dies closes nothing. Probes tell in 30 s."""
    probed = socket.socket(*address[:3])
    probed.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # a laptop's system may lack some
            probed.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return probed


def open_session(idle_seconds: float = 3) -> aiohttp.ClientSession:
    """A session with no connection limit, so that a control call never queues behind open streams."""
    # Idle connections must go before the server drops them, which races with a new request. vLLM's waits 5 s.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=idle_seconds, socket_factory=_probed_socket)
    timeout = aiohttp.ClientTimeout(sock_connect=5)
    return aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar())
