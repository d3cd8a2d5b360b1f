"""The deltas that a replica fetched last, kept for its peers."""

from collections.abc import Callable, Collection
from pathlib import Path

from rollout_fleet.weights.delta.patches import Delta
from rollout_fleet.weights.format.manifest import VersionManifest

_MAX_DELTAS = 20
_MAX_SHARE = 0.1
"""Of the model's size. The newest delta stays whatever its size."""
_SMALL_BYTES = 2**20


class DeltaCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifests: tuple[VersionManifest, ...] = ()
        folder.mkdir(exist_ok=True)

    def fetch(self, delta: Delta, on_piece: Callable[[], None]) -> None:
        delta.fetch(self.folder, on_piece)
        self._manifests = (*(each for each in self._manifests if each != delta.manifest), delta.manifest)

    def chain(self, digest: str, held: Collection[str]) -> list[VersionManifest] | None:
        """The deltas that lead to `digest` from one of `held`, oldest first."""
        found = []
        for manifest in reversed(self._manifests):
            if digest not in held and manifest.digest == digest and manifest.base:
                found.append(manifest)
                digest = manifest.base.digest
        return found[::-1] if digest in held else None

    def trim(self) -> None:
        kept = list(self._manifests[-_MAX_DELTAS:])
        room = _MAX_SHARE * sum(record.nbytes for record in kept[-1].tensors.values()) if kept else 0
        while len(kept) > 1 and sum(manifest.piece_bytes for manifest in kept) > max(room, _SMALL_BYTES):
            del kept[0]
        self._manifests = tuple(kept)
        hashes = {piece.hash for manifest in kept for piece in manifest.pieces}
        for path in self.folder.iterdir():
            if path.name not in hashes:
                path.unlink(missing_ok=True)
