"""Gets a release into the pod, from a peer or else the store, while the engine serves."""

import asyncio
import logging
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from rollout_fleet.agent.sources.peers import OfferRequest, Peer, PeerFailed
from rollout_fleet.agent.sources.uploads import Uploads
from rollout_fleet.agent.staging.delta_cache import DeltaCache
from rollout_fleet.agent.staging.host_copies import HostCopies, tensors_of
from rollout_fleet.agent.staging.host_copy_builder import HostCopyBuilder
from rollout_fleet.api.uris import UPLOAD_SCHEME, scheme_of
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.engine import BASE_DIGEST, Layout
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.protocol.replica import WeightUpdate
from rollout_fleet.runtime import clock, randomness, threads
from rollout_fleet.tensors.adapters import is_adapter
from rollout_fleet.tensors.host_copy import CopyRecord
from rollout_fleet.weights.checkpoint import Checkpoint, open_checkpoint
from rollout_fleet.weights.checks.model_files import check_checkpoint_files
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.blocks import Tensors
from rollout_fleet.weights.importers import skyrl
from rollout_fleet.weights.store.paths import folder_at, open_store

log = logging.getLogger(__name__)

GRACE_SECONDS = 15
"""How long missing or short files are waited for while nothing about them changes."""
_POLL_SECONDS = 0.5
_MAX_FETCHES = 16
"""One is wanted at a time. The others have been given up, and have yet to notice."""


@dataclass(frozen=True)
class Staged:
    digest: str
    path: Path | None
    """None for the base model, which the engine reads itself, and for a direct transfer."""
    probe: Probe | None = None
    store_bytes: int = 0
    peer_bytes: int = 0
    seconds: float = 0
    is_adapter: bool = False


@dataclass
class StagingJob:
    """One try at staging a release."""

    update: WeightUpdate
    layout: Layout | None = None
    """What to check the weights against. A release that is already proven can go without."""
    in_place: bool = True
    peers: Sequence[str] = ()
    on_change: Callable[[], object] = lambda: None
    """Called on any thread."""

    digest: str | None = None
    """Set, with `probe`, once there is enough here to offer a peer."""
    probe: Probe | None = None
    progress: str = ""
    store_bytes: int = 0
    peer_bytes: int = 0
    stop: threading.Event = field(default_factory=threading.Event)

    def tick(self, progress: str | None = None) -> None:
        if self.stop.is_set():
            raise InterruptedError
        self.progress = randomness.token_hex(16) if progress is None else progress


class StagingArea:
    """All file work runs in threads."""

    def __init__(self, folder: Path, store: str | None, token: str) -> None:
        self.copies = HostCopies(folder / "copies")
        self.delta_cache = DeltaCache(folder / "pieces")
        self.uploads = Uploads(folder / "uploads")
        self.job: StagingJob | None = None
        self._store_uri = store
        self._store: Folder | None = None
        self._token = token
        self._skyrl_digests: dict[str, str] = {}
        # A fetch may wait long for a peer, or hang on a dead volume, and must take no thread from other work.
        self._fetching = ThreadPoolExecutor(_MAX_FETCHES, "staging")

    async def stage(self, job: StagingJob, on_wait: Callable[[str], None]) -> Staged:
        if job.update.uri is None or job.update.group:
            return Staged(job.update.digest or BASE_DIGEST, None)
        self.job, started = job, clock.monotonic()
        try:
            digest, record = await self._fetch_when_whole(job, on_wait)
        finally:
            job.stop.set()
        # Only here, so that a thread which was given up adds nothing.
        if record:
            await threads.run(self.copies.add, digest, record)
        seconds, path = clock.monotonic() - started, self.copies.path(digest)
        adapts = is_adapter(self.copies.held[digest].record.tensors)
        return Staged(digest, path, job.probe, job.store_bytes, job.peer_bytes, seconds, adapts)

    async def tidy(self, digests: Collection[str | None], proven: WeightVersion | None) -> None:
        def remove_the_rest() -> None:
            self.copies.evict_except(digests)
            self.delta_cache.trim()
            if proven:
                self.uploads.empty(proven)

        try:
            await threads.run(remove_the_rest)
        except OSError as error:
            log.warning("Could not remove old weights: %s", error)

    async def _fetch_when_whole(
        self, job: StagingJob, on_wait: Callable[[str], None]
    ) -> tuple[str, CopyRecord | None]:
        loop, problem, give_up = asyncio.get_running_loop(), "", 0.0
        while True:
            try:
                return await loop.run_in_executor(self._fetching, self._fetch, job)
            except IncompleteWeights as error:
                if str(error) != problem:
                    problem, give_up = str(error), loop.time() + min(GRACE_SECONDS, job.update.timeout / 2)
                    on_wait(problem)
                if loop.time() >= give_up:
                    raise
            job.tick()
            await asyncio.sleep(_POLL_SECONDS)

    def _fetch(self, job: StagingJob) -> tuple[str, CopyRecord | None]:
        """The record is None if that copy is here already."""
        digest, trouble = job.update.digest, "no peer was named"
        if job.layout is None and digest and self.copies.is_sound(digest):
            return digest, None
        for url in job.peers:
            try:
                with closing(Peer(url, self._token)) as peer:
                    return self._from_peer(job, peer)
            except (PeerFailed, BadWeights) as error:
                trouble = str(error)
                log.info("Cannot copy version %s from a peer: %s", job.update.version, trouble)
        return self._from_folder(job, self._locate(job.update.uri or "", trouble))

    def _from_peer(self, job: StagingJob, peer: Peer) -> tuple[str, CopyRecord | None]:
        held = self._held()
        offer = peer.await_offer(OfferRequest(job.update.id, job.update.version, tuple(held)), job.tick)
        if not offer.digest or job.update.digest not in (None, offer.digest):
            raise PeerFailed(f"it has other weights, with digest {offer.digest}")
        job.probe = offer.probe
        if offer.digest in held:
            return (offer.digest, None) if self.copies.is_sound(offer.digest) else self._from_peer(job, peer)
        checkpoint = peer.open(offer, held)
        job.peer_bytes += checkpoint.nbytes
        return self._assemble(job, checkpoint, offer.digest) or self._from_peer(job, peer)

    def _from_folder(self, job: StagingJob, folder: Folder) -> tuple[str, CopyRecord | None]:
        if skyrl.is_delta(folder):
            return self._from_skyrl(job, folder)
        checkpoint = open_checkpoint(folder, self._held())
        check_checkpoint_files(checkpoint, job.layout.model if job.layout else None)
        manifest = checkpoint.manifest
        job.probe, job.store_bytes = manifest.probe if manifest else None, checkpoint.nbytes
        expected = job.update.digest or (manifest.digest if manifest else None)
        return self._assemble(job, checkpoint, expected) or self._from_folder(job, folder)

    def _from_skyrl(self, job: StagingJob, folder: Folder) -> tuple[str, CopyRecord | None]:
        def find_held(name: str) -> Tensors | None:
            digest = self._skyrl_digests.get(name, "")
            return tensors_of(self.copies.held[digest]) if self.copies.is_sound(digest) else None

        given = job.update.delta_base
        base, served = self._locate(given, "") if given else None, job.layout.model if job.layout else None
        name, checkpoint = skyrl.open_deltas(folder, base, find_held, served)
        job.probe, job.store_bytes = None, checkpoint.nbytes
        assembled = self._assemble(job, checkpoint, job.update.digest)
        assert assembled
        still_held = {
            name: digest for name, digest in self._skyrl_digests.items() if digest in self.copies.held
        }
        self._skyrl_digests = still_held | {name: assembled[0]}
        return assembled

    def _assemble(
        self, job: StagingJob, checkpoint: Checkpoint, expected: str | None
    ) -> tuple[str, CopyRecord | None] | None:
        """Returns None if the fault lay in this replica's own copy of the base, which is then forgotten."""
        for delta in checkpoint.deltas:
            self.delta_cache.fetch(delta, job.tick)
        if checkpoint.deltas:
            job.digest = expected
            job.on_change()
        assembly = HostCopyBuilder(checkpoint, self.delta_cache.folder, self.copies, job.layout, job.tick)
        try:
            digest, record = assembly.run(expected, in_place=job.in_place)
        except (ValueError, IndexError):
            if checkpoint.held is None or self.copies.is_sound(checkpoint.held):
                raise
            return None
        # The plugin may be reading the copy that is here, so that one stays.
        return digest, None if self.copies.is_sound(digest) else record

    def _locate(self, uri: str, trouble: str) -> Folder:
        if scheme_of(uri) == UPLOAD_SCHEME:
            if not self.uploads.folder(uri).names():
                raise OSError(f"it was uploaded to another replica, and {trouble}")
            return self.uploads.folder(uri)
        if self._store_uri is None:
            raise BadWeights("This replica has no weight store. Set spec.weightStore on the fleet.")
        # Opened late, so that bad credentials show in a sync's status and do not stop the agent.
        self._store = self._store or open_store(self._store_uri)
        return folder_at(self._store, uri)

    def _held(self) -> dict[str, Tensors]:
        return {digest: tensors_of(copy) for digest, copy in self.copies.held.items()}
