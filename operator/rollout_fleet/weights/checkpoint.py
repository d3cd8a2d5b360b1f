"""Opens a folder of weights: a Hugging Face checkpoint, or a published version with the chain behind it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import xxhash

from rollout_fleet.weights.delta import DamagedPatch, apply_patch, largest_patch
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.hugging_face import find_side_files, find_weight_files
from rollout_fleet.weights.manifest import (
    MANIFEST_NAME,
    PatchRecord,
    TensorRecord,
    VersionManifest,
    decode_manifest,
)
from rollout_fleet.weights.names import plain_names
from rollout_fleet.weights.places import snapshot_folder, version_folder
from rollout_fleet.weights.tensor import ITEM_BYTES, RawTensor
from rollout_fleet.weights.tensor_file import read_tensors

MAX_CHAIN = 128

HeldCopies = Callable[[str], dict[str, RawTensor] | None]
"""Gives the tensors with that digest if they are at hand, so that a chain need go back no further."""


@dataclass(frozen=True)
class Checkpoint:
    folders: tuple[Folder, ...]
    """Its own, and then each other one that it is read from."""
    tensors: dict[str, RawTensor]
    manifest: VersionManifest | None
    stored_bytes: int
    """What reading it takes from the store."""
    deltas: int = 0
    held_base: str | None = None
    """The digest of the held copy that the chain starts from, if it does."""

    @property
    def folder(self) -> Path:
        return self.folders[0].path

    def verify(self, records: Mapping[str, TensorRecord]) -> None:
        """Holds what was read against the manifest, if there is one."""
        if self.manifest is None:
            return
        culprit = f"{self.folder}, or a version that it builds on," if self.deltas else self.folder
        for name in sorted(records.keys() | self.manifest.tensors.keys()):
            if records.get(name) != self.manifest.tensors.get(name):
                raise BadWeights(f"{culprit} is damaged: tensor {name} does not match the manifest.")

    def read_side_files(self) -> dict[str, bytes]:
        own = self.folders[0]
        if self.manifest is None:
            return {name: own.read(name) for name in find_side_files(own)}
        files = {}
        for name, expected in self.manifest.side_files.items():
            holder = next((folder for folder in self.folders if folder.has(name)), own)
            files[name] = holder.read(name)
            if xxhash.xxh3_128_hexdigest(files[name]) != expected:
                raise BadWeights(f"{holder.path / name} is damaged: it does not match the manifest.")
        return files


def open_checkpoint(path: Path, within: Path | None = None, held: HeldCopies = lambda _: None) -> Checkpoint:
    """Reads headers and manifests only. With `within`, no file outside that folder is opened."""
    folder = Folder(path, within)
    folder.check()
    if folder.has(MANIFEST_NAME):
        return _open_version(folder, _read_manifest(folder), held, MAX_CHAIN)
    return _open_files(folder, find_weight_files(folder), None)


def _read_manifest(folder: Folder) -> VersionManifest:
    return decode_manifest(folder.read_text(MANIFEST_NAME), folder.path / MANIFEST_NAME)


def _open_files(folder: Folder, names: Iterable[str], manifest: VersionManifest | None) -> Checkpoint:
    paths = [folder.file(name) for name in names]
    tensors = plain_names(item for path in paths for item in read_tensors(path).items())
    if not tensors:
        raise BadWeights(f"{folder.path} holds no tensors.")
    return Checkpoint((folder,), tensors, manifest, sum(path.stat().st_size for path in paths))


def _open_version(folder: Folder, manifest: VersionManifest, held: HeldCopies, room: int) -> Checkpoint:
    if manifest.base is None:
        return _open_files(folder, manifest.files, manifest)
    if tensors := held(manifest.base.digest):
        return _patched(Checkpoint((), tensors, None, 0, held_base=manifest.base.digest), folder, manifest)
    if room == 0:
        raise BadWeights(f"{folder.path} lies more than {MAX_CHAIN} deltas deep. Publish a full version.")

    store = folder.path.resolve().parent.parent
    snapshot = replace(folder, path=snapshot_folder(store, manifest.name))
    if snapshot.has(MANIFEST_NAME) and (full := _read_manifest(snapshot)).digest == manifest.digest:
        return _open_files(snapshot, full.files, manifest)

    # Once a snapshot exists, the delta that it stands for may be deleted.
    places = (
        replace(folder, path=place(store, manifest.base.name)) for place in (version_folder, snapshot_folder)
    )
    base_folder = next((place for place in places if place.has(MANIFEST_NAME)), None)
    if base_folder is None:
        raise BadWeights(
            f"{folder.path} is a delta from version {manifest.base.name}, which is not in the store."
        )
    base = _read_manifest(base_folder)
    if base.digest != manifest.base.digest:
        raise BadWeights(f"{folder.path} is a delta from other weights than {base_folder.path} now holds.")
    return _patched(_open_version(base_folder, base, held, room - 1), folder, manifest)


def _patched(base: Checkpoint, folder: Folder, manifest: VersionManifest) -> Checkpoint:
    paths = {name: folder.file(name) for name in manifest.files}
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    tensors = dict(base.tensors)
    for name, patch in manifest.patches.items():
        if (
            name not in tensors
            or patch.file not in paths
            or patch.length > largest_patch(tensors[name].nbytes)
        ):
            raise BadWeights(f"{folder.path / MANIFEST_NAME} is damaged: the patch for {name} does not fit.")
        if patch.offset + patch.length > sizes[patch.file]:
            raise IncompleteWeights(f"{paths[patch.file]} is cut short.")
        chunks = partial(_patched_chunks, name, tensors[name], paths[patch.file], patch)
        tensors[name] = replace(tensors[name], chunks=chunks)
    stored_bytes = base.stored_bytes + sum(sizes.values())
    return Checkpoint(
        (folder, *base.folders), tensors, manifest, stored_bytes, base.deltas + 1, base.held_base
    )


def _patched_chunks(name: str, base: RawTensor, path: Path, record: PatchRecord) -> Iterator[memoryview]:
    with path.open("rb") as file:
        file.seek(record.offset)
        patch = file.read(record.length)
    try:
        yield from apply_patch(patch, base.chunks(), ITEM_BYTES[base.dtype])
    except DamagedPatch as error:
        raise BadWeights(f"{path} is damaged in the patch for tensor {name}: {error}.") from error
