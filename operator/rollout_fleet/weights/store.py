"""A weight store on a shared volume: one folder for each epoch, and in it one for each version."""

import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import msgspec

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.manifest import (
    FORMAT,
    FULL_CODEC,
    MANIFEST_NAME,
    VersionManifest,
    digest_of,
    record_tensors,
)
from rollout_fleet.weights.tensor import RawTensor
from rollout_fleet.weights.tensor_file import write_tensors

_WEIGHTS_NAME = "model.safetensors"


def version_folder(store: Path, version: WeightVersion) -> Path:
    return store / f"epoch-{version.epoch}" / f"version-{version.version}"


def reserve_epoch(store: Path, at_least: int) -> int:
    """Takes an epoch whose folder nobody has, so that a new fleet never writes among an old one's files."""
    matches = (re.fullmatch(r"epoch-([0-9]{1,9})", path.name) for path in store.iterdir())
    epoch = max([at_least, *(int(match[1]) + 1 for match in matches if match)])
    while True:
        try:
            _make_folder(store / f"epoch-{epoch}")
        except FileExistsError:
            epoch += 1
        else:
            return epoch


def write_version(store: Path, version: WeightVersion, tensors: Mapping[str, RawTensor]) -> VersionManifest:
    """The folder appears whole or not at all. Writing the same contents again changes nothing."""
    folder = version_folder(store, version)
    draft = folder.with_name(f".{folder.name}-{uuid.uuid4().hex}")
    _make_folder(draft)
    try:
        records = record_tensors(tensors, write_tensors(draft / _WEIGHTS_NAME, tensors))
        manifest = VersionManifest(
            FORMAT, FULL_CODEC, version.epoch, version.version, digest_of(records), (_WEIGHTS_NAME,), records
        )
        (draft / MANIFEST_NAME).write_bytes(msgspec.json.encode(manifest))
        for path in draft.iterdir():
            _share(path, 0o044)
        if not folder.exists():
            draft.rename(folder)
        elif (earlier := open_checkpoint(folder).manifest) is None or earlier.digest != manifest.digest:
            raise BadWeights(f"Version {version} is already published with other contents. Use a higher one.")
        return manifest
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _make_folder(path: Path) -> None:
    path.mkdir()
    _share(path, 0o055)


def _share(path: Path, bits: int) -> None:
    """Replicas run as another user than the trainer, whose umask may shut them out."""
    mode = path.stat().st_mode
    if mode & bits != bits:
        path.chmod(mode | bits)
