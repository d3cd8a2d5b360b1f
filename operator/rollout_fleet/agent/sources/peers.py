"""Gets weights from another agent. It blocks, so that large transfers stay off the event loop."""

import http.client
import threading
from collections.abc import Callable, Mapping

import msgspec
import numpy as np
from yarl import URL

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.runtime import clock
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.weights.checkpoint import Checkpoint
from rollout_fleet.weights.delta.patches import Delta
from rollout_fleet.weights.format.blocks import Block, Tensors
from rollout_fleet.weights.format.manifest import Piece, VersionManifest

OFFER_PATH = "/fleet/peer/offer"
PIECE_PATH = "/fleet/peer/piece"
COPY_PATH = "/fleet/peer/copy"
HOLD_SECONDS = 1
"""How long an agent holds a request for weights that it is still getting itself."""
PATIENCE_SECONDS = 10
"""A peer that shows no progress for so long is given up."""
_CONNECTIONS = 4


class OfferRequest(msgspec.Struct, frozen=True):
    update_id: str = msgspec.field(name="release_id")
    version: WeightVersion
    held: tuple[str, ...]


class Offer(msgspec.Struct, frozen=True):
    """With no digest, the peer is still at work."""

    progress: str
    """Takes a new value whenever that work advances, there or further up the tree."""
    digest: str | None = None
    probe: Probe | None = None
    deltas: list[VersionManifest] | None = None
    """From one of the held digests. Otherwise it offers a full copy, with these forms."""
    tensor_specs: dict[str, TensorSpec] = msgspec.field(default={}, name="forms")


class PeerFailed(Exception):
    """Another source may do better."""


class Peer:
    """Each thread keeps its connection until `close`."""

    def __init__(self, url: str, token: str) -> None:
        self._url = URL(url)
        self._headers = bearer(token)
        self._connections: dict[int, http.client.HTTPConnection] = {}

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def await_offer(self, wish: OfferRequest, on_wait: Callable[[str], None]) -> Offer:
        self.close()  # after long work here, the peer may have dropped an idle connection
        # Two agents that wait for each other pass old values back and forth, so only a new one counts.
        seen: dict[str, float] = {}
        while True:
            try:
                offer = msgspec.json.decode(
                    self._call("POST", OFFER_PATH, msgspec.json.encode(wish)), type=Offer
                )
            except msgspec.DecodeError as error:
                raise PeerFailed(
                    f"{self._url} gave an answer that this agent cannot read: {error}"
                ) from error
            if offer.digest:
                return offer
            on_wait(offer.progress)
            seen.setdefault(offer.progress, clock.monotonic())
            if clock.monotonic() > max(seen.values()) + PATIENCE_SECONDS:
                raise PeerFailed(f"{self._url} made no progress for {PATIENCE_SECONDS} s")

    def open(self, offer: Offer, held: Mapping[str, Tensors]) -> Checkpoint:
        def read_piece(piece: Piece) -> bytes:
            return self._call("GET", f"{PIECE_PATH}/{piece.hash}")

        def read_block(block: Block) -> list[Bits]:
            data = self._call("GET", f"{COPY_PATH}/{offer.digest}/{block.offset}/{block.nbytes}")
            return block.split(np.frombuffer(data, np.uint8))

        where = f"The peer {self._url}"
        if not offer.deltas or not offer.deltas[0].base:
            return Checkpoint(where, Tensors(offer.tensor_specs, read_block, _CONNECTIONS))
        base = offer.deltas[0].base.digest
        return Checkpoint(
            where, held[base], tuple(Delta(where, each, read_piece) for each in offer.deltas), base
        )

    def _call(self, method: str, path: str, body: bytes | None = None) -> bytes:
        connection = self._connections.get(threading.get_ident()) or self._connect()
        try:
            connection.request(method, path, body, self._headers)
            response = connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise PeerFailed(f"{self._url} did not answer: {error}") from error
        if response.status != 200:
            raise PeerFailed(
                f"{self._url} answered {response.status}: {answer[:200].decode(errors='replace')}"
            )
        return answer

    def _connect(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self._url.host or "", self._url.port, PATIENCE_SECONDS)
        self._connections[threading.get_ident()] = connection
        return connection
