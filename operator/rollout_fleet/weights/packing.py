"""Moves weights between a Hugging Face folder and a store, with no cluster."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.runtime import randomness
from rollout_fleet.tensors.adapters import SCALE, is_adapter
from rollout_fleet.weights.checkpoint import Checkpoint, open_checkpoint
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.blocks import Tensors
from rollout_fleet.weights.format.manifest import MANIFEST_NAME, VersionManifest, record_tensors
from rollout_fleet.weights.format.tensor_file import build_header, read_tensors, write_blocks
from rollout_fleet.weights.importers import peft
from rollout_fleet.weights.importers.hugging_face import SINGLE_NAME
from rollout_fleet.weights.store import retention
from rollout_fleet.weights.store.claims import CLAIM_NAME
from rollout_fleet.weights.store.disk import DiskFolder
from rollout_fleet.weights.store.paths import epoch_folder, snapshot_folder, stored_epochs, version_folder
from rollout_fleet.weights.store.writer import Contents, Published, store_version

Progress = Callable[[str, int], Callable[[int], None]]
"""Told of a step and its bytes, it returns what to call as bytes are done. That may be on any thread."""


def no_progress(step: str, total: int) -> Callable[[int], None]:
    return lambda _: None


@contextmanager
def read_folder(source: Path, step: str = "", progress: Progress = no_progress) -> Iterator[Contents]:
    """The files are read when their bytes are asked for."""
    checkpoint = open_checkpoint(DiskFolder(source.expanduser()))
    with _checked(checkpoint, progress) as tensors:
        yield Contents(_metered(tensors, step, progress), checkpoint.read_side_files())


def pack(
    source: Path, store: Folder, version: WeightVersion, base: WeightVersion | None, progress: Progress
) -> VersionManifest:
    folder = version_folder(store, version)
    if epoch_folder(store, version.epoch).has(CLAIM_NAME):
        raise BadWeights(
            f"Epoch {version.epoch} is a trainer's, which deletes its old versions. Use another."
        )
    with ExitStack() as stack:
        contents, earlier = stack.enter_context(read_folder(source, f"Packing {version}", progress)), None
        if base:
            stored, manifest = _open_version(store, base)
            earlier = Published(manifest, Contents(stack.enter_context(_checked(stored, progress))))
        if folder.has(MANIFEST_NAME):
            stack.enter_context(_checked(open_checkpoint(folder), progress))
        published = store_version(folder, version, contents, earlier)
        if len(open_checkpoint(folder).deltas) >= retention.SNAPSHOT_EVERY:
            store_version(snapshot_folder(store, version), version, contents)
    return published.manifest


def unpack(store: Folder, version: WeightVersion, destination: Path, progress: Progress) -> VersionManifest:
    """The files appear only once they have been verified, and none is ever overwritten."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} is in the way. Name a new or empty folder.")
    checkpoint, manifest = _open_version(store, version)
    draft = destination / f".draft-{randomness.token_hex(16)}"
    draft.mkdir(parents=True)
    try:
        for name, data in checkpoint.read_side_files().items():
            DiskFolder(draft).write(name, data)
        with checkpoint.rebuilt() as tensors:
            metered = _metered(tensors, f"Unpacking {version}", progress)
            hashes = write_blocks(
                draft / SINGLE_NAME, metered, build_header(tensors.tensor_specs, tensors.ranges)
            )
        checkpoint.verify(record_tensors(tensors.tensor_specs, hashes))
        if is_adapter(hashes):
            _rewrite_for_peft(draft)
        for path in draft.iterdir():
            path.rename(destination / path.name)
    finally:
        shutil.rmtree(draft)
    return manifest


def _rewrite_for_peft(folder: Path) -> None:
    stored = read_tensors(DiskFolder(folder), SINGLE_NAME)
    tensors = Tensors.of(
        {peft.PREFIX + name: each for name, each in stored.items() if not name.endswith(SCALE)}
    )
    write_blocks(folder / peft.WEIGHTS_NAME, tensors, build_header(tensors.tensor_specs, tensors.ranges))
    (folder / SINGLE_NAME).unlink()


def _open_version(store: Folder, version: WeightVersion) -> tuple[Checkpoint, VersionManifest]:
    folder = version_folder(store, version)
    checkpoint = open_checkpoint(folder) if folder.has(MANIFEST_NAME) else None
    if checkpoint is None or checkpoint.manifest is None:
        epochs = list(map(str, stored_epochs(store)))
        there = f"Its epochs are {', '.join(epochs[-20:])}." if epochs else "It is empty, or does not exist."
        raise BadWeights(
            f"The store {store} has no version {version.version} in epoch {version.epoch}. {there}"
        )
    return checkpoint, checkpoint.manifest


@contextmanager
def _checked(checkpoint: Checkpoint, progress: Progress) -> Iterator[Tensors]:
    """What is damaged must not be passed on under a fresh hash."""
    with checkpoint.rebuilt() as tensors:
        if checkpoint.manifest:
            hashes = _metered(tensors, f"Checking {checkpoint.manifest.name}", progress).hash()
            checkpoint.verify(record_tensors(tensors.tensor_specs, hashes))
        yield tensors


def _metered(tensors: Tensors, step: str, progress: Progress) -> Tensors:
    advance = progress(step, tensors.nbytes)
    return tensors.watched(lambda block, _: advance(block.nbytes))
