"""Moves weights between a Hugging Face folder and a store, with no cluster."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.checkpoint import Checkpoint, open_checkpoint
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.hugging_face import SINGLE_NAME
from rollout_fleet.weights.manifest import VersionManifest, record_tensors
from rollout_fleet.weights.places import version_folder
from rollout_fleet.weights.store import Contents, Published, write_snapshot_if_due, write_version
from rollout_fleet.weights.tensor import RawTensor
from rollout_fleet.weights.tensor_file import write_tensors

Progress = Callable[[str, int], Callable[[int], None]]
"""Told of a step and its bytes, it returns what to call as bytes are done. That may be on any thread."""


def pack(
    source: Path, store: Path, version: WeightVersion, base: WeightVersion | None, progress: Progress
) -> VersionManifest:
    checkpoint = open_checkpoint(source)
    if checkpoint.manifest:
        _check(checkpoint, progress)
    earlier = None
    if base:
        stored, manifest = _open_version(store, base)
        _check(stored, progress)
        earlier = Published(manifest, Contents(stored.tensors))
    if version_folder(store, version).exists():
        _check(_open_version(store, version)[0], progress)
    store.mkdir(parents=True, exist_ok=True)
    tensors = _metered(checkpoint.tensors, f"Packing {version}", progress)
    published = write_version(store, version, Contents(tensors, checkpoint.read_side_files()), earlier)
    write_snapshot_if_due(store, published)
    return published.manifest


def unpack(store: Path, version: WeightVersion, destination: Path, progress: Progress) -> VersionManifest:
    """The files appear only once they have been verified, and none is ever overwritten."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} is in the way. Name a new or empty folder.")
    checkpoint, manifest = _open_version(store, version)
    draft = destination / f".draft-{uuid.uuid4().hex}"
    draft.mkdir(parents=True)
    try:
        for name, data in checkpoint.read_side_files().items():
            (draft / name).write_bytes(data)
        tensors = _metered(checkpoint.tensors, f"Unpacking {version}", progress)
        checkpoint.verify(record_tensors(tensors, write_tensors(draft / SINGLE_NAME, tensors)))
        for path in draft.iterdir():
            path.rename(destination / path.name)
    finally:
        shutil.rmtree(draft)
    return manifest


def _open_version(store: Path, version: WeightVersion) -> tuple[Checkpoint, VersionManifest]:
    folder = version_folder(store, version)
    checkpoint = open_checkpoint(folder) if folder.exists() else None
    if checkpoint is None or checkpoint.manifest is None:
        raise BadWeights(f"The store {store} has no version {version.version} in epoch {version.epoch}.")
    return checkpoint, checkpoint.manifest


def _check(checkpoint: Checkpoint, progress: Progress) -> None:
    """What is damaged must not be passed on under a fresh hash."""
    tensors = _metered(checkpoint.tensors, f"Checking {checkpoint.folder.name}", progress)
    checkpoint.verify(record_tensors(tensors, {name: tensor.hash() for name, tensor in tensors.items()}))


def _metered(tensors: Mapping[str, RawTensor], step: str, progress: Progress) -> dict[str, RawTensor]:
    advance = progress(step, sum(tensor.nbytes for tensor in tensors.values()))

    def chunks(tensor: RawTensor) -> Iterator[memoryview]:
        for chunk in tensor.chunks():
            yield chunk
            advance(len(chunk))

    return {name: replace(tensor, chunks=partial(chunks, tensor)) for name, tensor in tensors.items()}
