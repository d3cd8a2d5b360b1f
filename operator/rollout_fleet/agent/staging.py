"""Copies a release from the store to the pod's own disk, checking it on the way, while the engine serves."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from rollout_fleet.api.weight_sync import uri_path
from rollout_fleet.protocol.engine import BASE_DIGEST, Layout
from rollout_fleet.protocol.replica import Release
from rollout_fleet.weights.checkpoint import Checkpoint, open_checkpoint
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.fit import check_fit, check_tied_head
from rollout_fleet.weights.manifest import digest_of, record_tensors
from rollout_fleet.weights.tensor import RawTensor
from rollout_fleet.weights.tensor_file import read_tensors, write_tensors

GRACE_SECONDS = 15
"""How long missing or short files are waited for while nothing about them changes."""
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Staged:
    digest: str
    path: Path | None
    """None for the base model, which the engine reads itself."""
    bytes_fetched: int = 0
    seconds: float = 0


class StagingArea:
    """Holds one safetensors file for each digest. All file work runs in threads."""

    def __init__(self, folder: Path, store: Path | None) -> None:
        self._folder = folder
        self._store = store

    async def stage(self, release: Release, layout: Layout | None, on_wait: Callable[[str], None]) -> Staged:
        """Checks the weights against `layout`, which a release that is already proven can go without."""
        if release.uri is None:
            return Staged(BASE_DIGEST, None)
        loop = asyncio.get_running_loop()
        problem, give_up = "", 0.0
        while True:
            stop = threading.Event()
            try:
                return await asyncio.to_thread(self._fetch, release, release.uri, layout, stop)
            except IncompleteWeights as error:
                if str(error) != problem:
                    problem, give_up = str(error), loop.time() + min(GRACE_SECONDS, release.timeout / 2)
                    on_wait(problem)
                if loop.time() >= give_up:
                    raise
            finally:
                stop.set()
            await asyncio.sleep(_POLL_SECONDS)

    async def keep_only(self, digests: Collection[str | None]) -> None:
        def remove_others() -> None:
            for path in self._folder.glob("*.safetensors"):
                if path.stem not in digests:
                    path.unlink(missing_ok=True)

        await asyncio.to_thread(remove_others)

    def _fetch(self, release: Release, uri: str, layout: Layout | None, stop: threading.Event) -> Staged:
        started = time.monotonic()
        if layout is None and release.digest and self._holds(release.digest):
            return Staged(release.digest, self._path(release.digest))
        if self._store is None:
            raise BadWeights("This replica has no weight store. Set spec.weightStore on the fleet.")

        path = Path(uri_path(uri))
        checkpoint = open_checkpoint(path, self._store, self._held_tensors)
        try:
            digest = self._copy(checkpoint, release, layout, stop)
        except BadWeights:
            if checkpoint.held_base is None or self._holds(checkpoint.held_base):
                raise
            # The fault is in this replica's own copy of the base, and the store's is as good as ever.
            self._path(checkpoint.held_base).unlink(missing_ok=True)
            checkpoint = open_checkpoint(path, self._store)
            digest = self._copy(checkpoint, release, layout, stop)
        return Staged(digest, self._path(digest), checkpoint.stored_bytes, time.monotonic() - started)

    def _copy(
        self, checkpoint: Checkpoint, release: Release, layout: Layout | None, stop: threading.Event
    ) -> str:
        if layout:
            check_fit(checkpoint.tensors, layout)
        draft = self._folder / f"draft-{threading.get_ident()}.safetensors"
        try:
            finite = layout.required if layout else ()
            hashes = write_tensors(draft, checkpoint.tensors, finite=finite, stop=stop)
            records = record_tensors(checkpoint.tensors, hashes)
            checkpoint.verify(records)
            if layout:
                check_tied_head(records, layout)
            digest = digest_of(records)
            if release.digest not in (None, digest):
                raise BadWeights(
                    f"{checkpoint.folder} has digest {digest}, but {release.digest} is expected."
                )
            draft.replace(self._path(digest))
            return digest
        finally:
            draft.unlink(missing_ok=True)

    def _holds(self, digest: str) -> bool:
        """A copy from before the agent restarted counts only if it still has its digest."""
        tensors = self._held_tensors(digest) or {}
        return digest_of(record_tensors(tensors, {name: tensors[name].hash() for name in tensors})) == digest

    def _held_tensors(self, digest: str) -> dict[str, RawTensor] | None:
        try:
            return read_tensors(self._path(digest))
        except (FileNotFoundError, BadWeights):
            return None

    def _path(self, digest: str) -> Path:
        return self._folder / f"{digest}.safetensors"
