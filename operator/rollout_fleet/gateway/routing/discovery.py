"""Finds agents through the fleet's headless Service."""

import asyncio
import socket

from yarl import URL


async def resolve_agents(host: str, port: int) -> set[str] | None:
    try:
        records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return None
    return {str(URL.build(scheme="http", host=str(address[0]), port=port)) for *_, address in records}
