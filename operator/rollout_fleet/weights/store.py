"""Writes versions to a weight store on a shared volume."""

import contextlib
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.diff import diff_tensors
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.hugging_face import SINGLE_NAME
from rollout_fleet.weights.manifest import (
    DELTA_CODEC,
    FORMAT,
    FULL_CODEC,
    MANIFEST_NAME,
    PatchRecord,
    VersionManifest,
    VersionRecord,
    digest_of,
    record_tensors,
)
from rollout_fleet.weights.places import epoch_folder, snapshot_folder, version_folder
from rollout_fleet.weights.tensor import RawTensor
from rollout_fleet.weights.tensor_file import write_tensors

SNAPSHOT_EVERY = 20
"""A new replica reads one full checkpoint and at most this many deltas."""
_PATCHES_NAME = "patches.bin"


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, RawTensor]
    side_files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Published:
    manifest: VersionManifest
    contents: Contents


def reserve_epoch(store: Path, at_least: int) -> int:
    """Takes an epoch whose folder nobody has, so that a new fleet never writes among an old one's files."""
    matches = (re.fullmatch(r"epoch-([0-9]{1,9})", path.name) for path in store.iterdir())
    epoch = max([at_least, *(int(match[1]) + 1 for match in matches if match)])
    while True:
        try:
            _make_folder(epoch_folder(store, epoch))
        except FileExistsError:
            epoch += 1
        else:
            return epoch


def write_version(
    store: Path, version: WeightVersion, contents: Contents, base: Published | None = None
) -> Published:
    """Writes a delta from `base` if that is much smaller. Writing the same weights again changes nothing."""
    folder = version_folder(store, version)
    with contextlib.suppress(FileExistsError):
        _make_folder(folder.parent)
    with _draft_of(folder) as draft:
        has_base = base is not None and _is_readable(store, base.manifest)
        manifest = _write_delta(draft, version, contents, base) if base and has_base else None
        manifest = manifest or _write_full(draft, version, contents)
        if _commit(draft, folder, manifest):
            return Published(manifest, contents)
    earlier = open_checkpoint(folder).manifest
    if earlier is None or (earlier.digest, earlier.side_files) != (manifest.digest, manifest.side_files):
        raise BadWeights(f"Version {version} is already published with other contents. Use a higher one.")
    return Published(earlier, contents)


def write_snapshot_if_due(store: Path, published: Published) -> None:
    """Keeps chains short. No replica that follows the deltas needs a snapshot, so none waits for it."""
    version = published.manifest.name
    if open_checkpoint(version_folder(store, version)).deltas >= SNAPSHOT_EVERY:
        with _draft_of(snapshot_folder(store, version)) as draft:
            _commit(draft, snapshot_folder(store, version), _write_full(draft, version, published.contents))


def _is_readable(store: Path, manifest: VersionManifest) -> bool:
    """Someone may have cleaned the store, and a delta from what is gone would be of no use."""
    try:
        stored = open_checkpoint(version_folder(store, manifest.name))
    except BadWeights:
        return False
    same = stored.manifest is not None and stored.manifest.digest == manifest.digest
    return same and stored.deltas < 2 * SNAPSHOT_EVERY


def _write_full(draft: Path, version: WeightVersion, contents: Contents) -> VersionManifest:
    hashes = write_tensors(draft / SINGLE_NAME, contents.tensors)
    return _describe(version, contents, hashes, _write_side_files(draft, contents, {}))


def _write_delta(
    draft: Path, version: WeightVersion, contents: Contents, base: Published
) -> VersionManifest | None:
    diff = diff_tensors(base.contents.tensors, base.manifest.tensors, contents.tensors)
    if diff is None:
        return None
    patches = {}
    with (draft / _PATCHES_NAME).open("wb") as file:
        for name, patch in diff.patches.items():
            patches[name] = PatchRecord(_PATCHES_NAME, file.tell(), len(patch))
            file.write(patch)
    side_files = _write_side_files(draft, contents, base.manifest.side_files)
    return replace(
        _describe(version, contents, diff.hashes, side_files),
        codec=DELTA_CODEC,
        files=(_PATCHES_NAME,),
        base=VersionRecord(base.manifest.epoch, base.manifest.version, base.manifest.digest),
        patches=patches,
    )


def _write_side_files(draft: Path, contents: Contents, inherited: Mapping[str, str]) -> dict[str, str]:
    hashes = {name: xxhash.xxh3_128_hexdigest(data) for name, data in contents.side_files.items()}
    for name, data in contents.side_files.items():
        if hashes[name] != inherited.get(name):
            (draft / name).write_bytes(data)
    return hashes


def _describe(
    version: WeightVersion, contents: Contents, hashes: Mapping[str, str], side_files: dict[str, str]
) -> VersionManifest:
    records = record_tensors(contents.tensors, hashes)
    return VersionManifest(
        format=FORMAT,
        codec=FULL_CODEC,
        epoch=version.epoch,
        version=version.version,
        digest=digest_of(records),
        files=(SINGLE_NAME,),
        tensors=records,
        side_files=side_files,
    )


@contextlib.contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    draft = folder.with_name(f".{folder.name}-{uuid.uuid4().hex}")
    _make_folder(draft)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _commit(draft: Path, folder: Path, manifest: VersionManifest) -> bool:
    """The folder appears whole or not at all. Returns False if it is there already."""
    (draft / MANIFEST_NAME).write_bytes(msgspec.json.encode(manifest))
    for path in draft.iterdir():
        _share(path, 0o044)
    if folder.exists():
        return False
    draft.rename(folder)
    return True


def _make_folder(path: Path) -> None:
    path.mkdir()
    _share(path, 0o055)


def _share(path: Path, bits: int) -> None:
    """Replicas run as another user than the trainer, whose umask may shut them out."""
    mode = path.stat().st_mode
    if mode & bits != bits:
        path.chmod(mode | bits)
