"""`python3 -m rollout_fleet.plugin.launch`: starts vLLM in all pods of a replica, and ends it in all.

vLLM does not notice a lost follower until a request hangs, and cannot take one back. So the launchers stay
connected, and each ends when any other does. The kubelet then starts them again, with its own back-off. Until
all are there none starts vLLM, so a pod that is Pending costs the others no restart.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from rollout_fleet.protocol.engine import FAILURE_FILE_VARIABLE
from rollout_fleet.protocol.pod_group import POD_GROUP_LOST, POD_NAME_VARIABLE, RENDEZVOUS_PORT, NodeRank

SILENCE_SECONDS = 30
BEAT_SECONDS = 1
_CONNECT_SECONDS = 5
_BEAT, _GO = b"\n", b"go\n"
_LOST = (OSError, EOFError, ValueError)


class _Line:
    """A connection to another launcher."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._beating = asyncio.create_task(self._beat())

    async def read(self) -> bytes:
        """The next message. Raises one of `_LOST` if the other side is gone or silent."""
        while True:
            async with asyncio.timeout(SILENCE_SECONDS):
                if (message := await self._reader.readuntil()) != _BEAT:
                    return message

    async def until_lost(self) -> None:
        with contextlib.closing(self), contextlib.suppress(*_LOST):
            await self.read()

    def close(self) -> None:
        self._beating.cancel()
        self.writer.close()

    async def _beat(self) -> None:
        while not self.writer.is_closing():
            self.writer.write(_BEAT)
            await asyncio.sleep(BEAT_SECONDS)


async def _gather_followers(seat: NodeRank, port: int) -> tuple[str, list[asyncio.Task[None]]]:
    """Returns the leader's address, and a task for each other pod that ends when that pod is lost."""
    present: dict[str, tuple[_Line, asyncio.Task[None]]] = {}
    arrivals: asyncio.Queue[tuple[str, _Line]] = asyncio.Queue()

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = _Line(reader, writer)
        with contextlib.suppress(*_LOST):
            if (name := (await line.read()).decode().strip()) in seat.pods[1:]:
                arrivals.put_nowait((name, line))
                return
        line.close()

    server = await asyncio.start_server(greet, port=port)
    while missing := [pod for pod in seat.pods[1:] if pod not in present or present[pod][1].done()]:
        print(f"Waiting for {', '.join(missing)}.", flush=True)
        name, line = await arrivals.get()
        if name in present:
            present[name][0].close()
        present[name] = line, asyncio.create_task(line.until_lost())
    server.close()
    for line, _ in present.values():
        line.writer.write(_GO)
    return line.writer.get_extra_info("sockname")[0], [lost for _, lost in present.values()]


async def _join_leader(seat: NodeRank, host: str, port: int) -> tuple[str, list[asyncio.Task[None]]]:
    print(f"Waiting for {seat.pods[0]}.", flush=True)
    while True:
        line = None
        with contextlib.suppress(*_LOST):
            async with asyncio.timeout(_CONNECT_SECONDS):
                line = _Line(*await asyncio.open_connection(host, port))
            line.writer.write(f"{seat.pods[seat.rank]}\n".encode())
            if await line.read() == _GO:
                return line.writer.get_extra_info("peername")[0], [asyncio.create_task(line.until_lost())]
        if line:
            line.close()
        await asyncio.sleep(BEAT_SECONDS)


def build_flags(seat: NodeRank, leader_address: str) -> list[str]:
    """The ranks of one replica sample together, so they share its seed."""
    flags = [f"--nnodes={seat.nodes}", f"--node-rank={seat.rank}", f"--master-addr={leader_address}"]
    return [*flags, f"--seed={seat.replica}", *(("--headless", "--api-server-count=0") if seat.rank else ())]


def _tell_of_loss() -> None:
    """The engine's own cause, if it has left one, is the better."""
    print(message := f"error: {POD_GROUP_LOST}, so all start again.", flush=True)
    with contextlib.suppress(OSError, KeyError):
        if not (path := Path(os.environ[FAILURE_FILE_VARIABLE])).read_text():
            path.write_text(message)


async def launch(command: Sequence[str], seat: NodeRank, leader: str, port: int = RENDEZVOUS_PORT) -> int:
    """Returns the container's exit code."""
    address, losses = await (_join_leader(seat, leader, port) if seat.rank else _gather_followers(seat, port))
    engine = await asyncio.create_subprocess_exec(*command, *build_flags(seat, address))
    tasks = [*losses, asyncio.create_task(engine.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if engine.returncode is not None:
            return engine.returncode or 1  # a follower whose worker has died ends with 0
        _tell_of_loss()
        return 1
    finally:
        for loss in losses:
            loss.cancel()  # which tells the others
        with contextlib.suppress(ProcessLookupError):
            engine.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs vLLM as one pod's part of a replica.")
    parser.add_argument("--nodes", type=int, required=True)
    parser.add_argument("--domain", required=True, help="under which each pod has its name")
    parser.add_argument("command", nargs="+")
    flags = parser.parse_args()

    # The pod has drained by then, and a container's first process ignores signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    own = NodeRank.of(os.environ[POD_NAME_VARIABLE], flags.nodes)
    sys.exit(asyncio.run(launch(flags.command, own, f"{own.pods[0]}.{flags.domain}")))
