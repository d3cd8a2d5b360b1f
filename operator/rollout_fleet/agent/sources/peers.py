"""The client by which an agent fetches a version from a peer, and the messages between the two.

A fleet's agents form a tree, and only its root reads the store. A peer offers the deltas from a version that
its child holds, or else a full copy. The child checks whatever it gets, as it would from the store.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent import futures
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import numpy as np

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.network import open_session
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.weights.checkpoint import Checkpoint, Held
from rollout_fleet.weights.delta.patches import Delta
from rollout_fleet.weights.format.blocks import Block, Scratch, Tensors
from rollout_fleet.weights.format.manifest import Piece, VersionManifest

OFFER_PATH = "/fleet/peer/offer"
PIECE_PATH = "/fleet/peer/piece"
COPY_PATH = "/fleet/peer/copy"
HOLD_SECONDS = 1
"""How long an agent holds a request for weights that it is still fetching itself."""
PATIENCE_SECONDS = 10
"""A peer that shows no progress for so long is given up."""
_CONNECTIONS = 4
"""How many blocks of a full copy are fetched at once."""


class OfferRequest(msgspec.Struct, frozen=True):
    """An agent's request for the weights of an update."""

    update_id: str = msgspec.field(name="release_id")
    version: WeightVersion
    held: tuple[str, ...]
    """The digests of the versions that it has already."""


class Offer(msgspec.Struct, frozen=True):
    """A peer's answer: what it can send, or, with no digest, that it is still at work."""

    progress: str
    """A value that changes whenever that work advances, at the peer or further up the tree."""
    digest: str | None = None
    probe: Probe | None = None
    deltas: list[VersionManifest] | None = None
    """The deltas from one of the held versions, oldest first."""
    tensor_specs: dict[str, TensorSpec] = msgspec.field(default={}, name="forms")
    """The tensors of a full copy, which is offered when there are no such deltas."""


class PeerFailed(Exception):
    """The peer cannot give the weights. Another peer or the store still may."""


@asynccontextmanager
async def connect_to_peer(url: str, token: str) -> AsyncIterator["Peer"]:
    """Yields a client of one peer. When the block ends, any thread that still reads from it gets an error."""
    closed: futures.Future[None] = futures.Future()
    async with open_session() as session:
        try:
            yield Peer(url, token, session, closed)
        finally:
            closed.set_result(None)


class Peer:
    """A client of one peer.

    Worker threads read its weights, and the event loop carries out their requests. The loop also relays
    tokens, so it only copies each chunk into the thread's buffer as it arrives, and never handles a whole
    block at once.
    """

    def __init__(
        self, url: str, token: str, session: aiohttp.ClientSession, closed: futures.Future[None]
    ) -> None:
        self._url = url
        self._headers = bearer(token)
        self._session = session
        self._closed = closed
        self._loop = asyncio.get_running_loop()

    async def wait_for_offer(self, wanted: OfferRequest, on_progress: Callable[[str], None]) -> Offer:
        """Returns an offer with a digest. It waits for as long as the peer shows progress."""
        # Two agents that wait for each other pass old values back and forth, so only a new one counts.
        seen: set[str] = set()
        deadline = 0.0
        while True:
            offer = await self._request_offer(wanted)
            if offer.digest:
                return offer
            on_progress(offer.progress)
            if offer.progress not in seen:
                seen.add(offer.progress)
                deadline = clock.monotonic() + PATIENCE_SECONDS
            elif clock.monotonic() > deadline:
                raise PeerFailed(f"{self._url} made no progress for {PATIENCE_SECONDS} s")

    def open(self, offer: Offer, held: Held) -> Checkpoint:
        """Returns the way to read what was offered. Reading it blocks, so only worker threads may."""
        scratch = Scratch()

        def read_block(block: Block) -> list[Bits]:
            data = scratch.for_block(block)
            self._read_into(data, f"{COPY_PATH}/{offer.digest}/{block.offset}/{block.nbytes}")
            return block.split(data)

        def read_piece(piece: Piece) -> memoryview:
            data = np.empty(piece.nbytes, np.uint8)
            self._read_into(data, f"{PIECE_PATH}/{piece.hash}")
            return data.data

        where = f"The peer {self._url}"
        base = offer.deltas[0].base if offer.deltas else None
        if not offer.deltas or base is None:
            return Checkpoint(where, Tensors(offer.tensor_specs, read_block, _CONNECTIONS))
        deltas = tuple(Delta(where, manifest, read_piece) for manifest in offer.deltas)
        return Checkpoint(where, held[base.digest], deltas, held_digest=base.digest)

    async def _request_offer(self, wanted: OfferRequest) -> Offer:
        async with self._request("POST", OFFER_PATH, msgspec.json.encode(wanted)) as response:
            answer = await response.read()
        try:
            return msgspec.json.decode(answer, type=Offer)
        except msgspec.DecodeError as error:
            raise PeerFailed(f"{self._url} gave an answer that this agent cannot read: {error}") from error

    def _read_into(self, buffer: Bits, path: str) -> None:
        """Blocks the calling thread until the event loop has filled the buffer."""
        if not self._closed.done():
            download = asyncio.run_coroutine_threadsafe(self._download(buffer.data, path), self._loop)
            # Once the client is closed the loop may stop, and then the download would never end.
            futures.wait([download, self._closed], return_when=futures.FIRST_COMPLETED)
            if download.done():
                return download.result()
            download.cancel()
        raise PeerFailed(f"the connection to {self._url} has been closed")

    async def _download(self, buffer: memoryview, path: str) -> None:
        async with self._request("GET", path) as response:
            if response.content_length != len(buffer):
                raise PeerFailed(f"{self._url} has {response.content_length} bytes, not {len(buffer)}")
            filled = 0
            async for chunk, _ in response.content.iter_chunks():
                buffer[filled : filled + len(chunk)] = chunk
                filled += len(chunk)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. Any failure, even while its body is read, becomes PeerFailed."""
        timeout = aiohttp.ClientTimeout(sock_connect=PATIENCE_SECONDS, sock_read=PATIENCE_SECONDS)
        try:
            async with self._session.request(
                method,
                self._url + path,
                data=body,
                headers=self._headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    reason = (await response.content.read(200)).decode(errors="replace")
                    raise PeerFailed(f"{self._url} answered {response.status}: {reason}")
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise PeerFailed(f"{self._url} did not answer: {error}") from error
