"""Opens a folder of weights: a Hugging Face checkpoint, or a published version with the chain behind it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from rollout_fleet.tensors.adapters import is_adapter
from rollout_fleet.tensors.tensor import bare_tensor_specs
from rollout_fleet.weights.delta.patches import Delta, Patches, patched
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.blocks import Tensors
from rollout_fleet.weights.format.manifest import (
    MANIFEST_NAME,
    TensorRecord,
    VersionManifest,
    decode_manifest,
    side_file_name,
)
from rollout_fleet.weights.format.names import plain_names
from rollout_fleet.weights.format.tensor_file import read_tensors
from rollout_fleet.weights.importers import peft
from rollout_fleet.weights.importers.hugging_face import (
    find_side_files,
    find_weight_files,
    holds_only_an_adapter,
)
from rollout_fleet.weights.store.paths import snapshot_folder, version_folder

MAX_CHAIN = 128
_PAST_SNAPSHOT = 20
"""How far back from a snapshot a held copy is looked for."""


@dataclass(frozen=True)
class Checkpoint:
    """The way to a set of weights: where to start, and the deltas from there."""

    where: str
    start: Tensors
    deltas: tuple[Delta, ...] = ()
    """Oldest first."""
    held: str | None = None
    """The digest of `start`, if the reader had it already."""
    manifest: VersionManifest | None = None
    folders: tuple[Folder, ...] = ()
    """Its own, and then each other one that it is read from."""
    hashes: Mapping[str, str] = field(default_factory=dict)
    """Of those tensors that another trainer's own manifest vouches for."""
    known_bytes: int | None = None

    @property
    def nbytes(self) -> int:
        """What reading it transfers, headers and manifests aside."""
        if self.known_bytes is not None:
            return self.known_bytes
        return (0 if self.held else self.start.nbytes) + sum(
            each.manifest.piece_bytes for each in self.deltas
        )

    @contextmanager
    def rebuilt(self) -> Iterator[Tensors]:
        """The weights themselves, which the caller is to `verify`."""
        with TemporaryDirectory(prefix="rollout-fleet-") as pieces:
            for delta in self.deltas:
                delta.fetch(Path(pieces))
            yield patched(self.start, [Patches(delta, Path(pieces)) for delta in self.deltas])

    def verify(self, records: Mapping[str, TensorRecord]) -> None:
        """Holds what was read against the manifest, if there is one."""
        if wrong := [name for name, expected in self.hashes.items() if records[name].hash != expected]:
            raise BadWeights(
                f"{self.where} is damaged, or has another base: tensor {min(wrong)} fails its checksum."
            )
        if self.manifest is None or records == self.manifest.tensors:
            return
        culprit = f"{self.where}, or a version that it builds on," if self.deltas else self.where
        names = records.keys() | self.manifest.tensors.keys()
        name = min(name for name in names if records.get(name) != self.manifest.tensors.get(name))
        raise BadWeights(f"{culprit} is damaged: tensor {name} does not match the manifest.")

    def read_side_files(self) -> dict[str, bytes]:
        own = self.folders[0]
        if self.manifest is None:
            config = [peft.CONFIG_NAME] if is_adapter(self.start.tensor_specs) else []
            return {name: own.read(name) for name in (*find_side_files(own), *config)}
        files = {}
        for name, expected in self.manifest.side_files.items():
            stored = side_file_name(expected)
            holder = next((folder for folder in self.folders if folder.has(stored)), own)
            files[name] = holder.read(stored)
            if xxhash.xxh3_128_hexdigest(files[name]) != expected:
                raise BadWeights(f"{holder}/{stored} is damaged: it does not match the manifest.")
        return files


def open_checkpoint(folder: Folder, held: Mapping[str, Tensors] | None = None) -> Checkpoint:
    """Reads headers and manifests only. A chain goes back no further than to a digest in `held`."""
    manifest = read_manifest(folder)
    if manifest is None:
        folder.check()
        if holds_only_an_adapter(folder):
            return _open_adapter(folder)
        return _open_files(folder, find_weight_files(folder), None)
    checkpoint = _open_version(folder, manifest, held or {}, MAX_CHAIN)
    if any(
        bare_tensor_specs(delta.manifest.tensors) != checkpoint.start.tensor_specs
        for delta in checkpoint.deltas
    ):
        raise BadWeights(f"{folder} is damaged: it is a delta from a model with other tensors.")
    return replace(checkpoint, where=str(folder), manifest=manifest)


def read_manifest(folder: Folder) -> VersionManifest | None:
    if not folder.has(MANIFEST_NAME):
        return None
    return decode_manifest(folder.read_text(MANIFEST_NAME), f"{folder}/{MANIFEST_NAME}")


def _open_files(folder: Folder, files: Iterable[str], manifest: VersionManifest | None) -> Checkpoint:
    stored = (item for file in files for item in read_tensors(folder, file).items())
    tensors = plain_names(stored, of_adapter=manifest is not None and is_adapter(manifest.tensors))
    if not tensors:
        raise BadWeights(f"{folder} holds no tensors.")
    return Checkpoint(str(folder), Tensors.of(tensors, folder.threads), manifest=manifest, folders=(folder,))


def _open_adapter(folder: Folder) -> Checkpoint:
    if folder.has("adapter_model.bin") and not folder.has(peft.WEIGHTS_NAME):
        raise BadWeights(
            f"{folder}/adapter_model.bin is a pickle file, which is never loaded. Save it as safetensors."
        )
    config = peft.AdapterConfig.read(folder.read_text(peft.CONFIG_NAME), f"{folder}/{peft.CONFIG_NAME}")
    stored = read_tensors(folder, peft.WEIGHTS_NAME)
    if others := [name for name in stored if ".lora_" not in name]:
        raise BadWeights(f"{folder} also holds tensor {others[0]}, which is no part of a LoRA adapter.")
    tensors = peft.with_scales(peft.adapter_tensors(stored.items()), config)
    return Checkpoint(str(folder), Tensors.of(tensors, folder.threads), folders=(folder,))


def _open_version(
    folder: Folder, manifest: VersionManifest, held: Mapping[str, Tensors], room: int
) -> Checkpoint:
    if manifest.base is None:
        return _open_files(folder, manifest.files, manifest)
    if manifest.base.digest in held:
        return _then(Checkpoint("", held[manifest.base.digest], held=manifest.base.digest), folder, manifest)
    snapshot = snapshot_folder(folder.parent.parent, manifest.name)
    full = read_manifest(snapshot)
    if full is None or full.digest != manifest.digest:
        return _then(_open_base(folder, manifest, held, room), folder, manifest)
    if held and room > _PAST_SNAPSHOT:
        try:
            if (base := _open_base(folder, manifest, held, _PAST_SNAPSHOT)).held:
                return _then(base, folder, manifest)
        except BadWeights:
            pass  # the snapshot needs none of those versions
    return _open_files(snapshot, full.files, manifest)


def _open_base(folder: Folder, delta: VersionManifest, held: Mapping[str, Tensors], room: int) -> Checkpoint:
    assert delta.base
    if room == 0:
        raise BadWeights(f"{folder} lies more than {MAX_CHAIN} deltas deep. Publish a full version.")
    # Once a snapshot exists, the delta that it stands for may be deleted.
    for place in (version_folder, snapshot_folder):
        base_folder = place(folder.parent.parent, delta.base.name)
        if base := read_manifest(base_folder):
            if base.digest != delta.base.digest:
                raise BadWeights(f"{folder} is a delta from other weights than {base_folder} now holds.")
            return _open_version(base_folder, base, held, room - 1)
    raise BadWeights(f"{folder} is a delta from version {delta.base.name}, which is not in the store.")


def _then(base: Checkpoint, folder: Folder, manifest: VersionManifest) -> Checkpoint:
    delta = Delta(str(folder), manifest, lambda piece: folder.read_range(piece.file, 0, piece.nbytes))
    return replace(base, deltas=(*base.deltas, delta), folders=(folder, *base.folders))
