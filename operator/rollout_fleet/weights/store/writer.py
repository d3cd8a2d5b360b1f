"""Writes a version: its files first, under names that no other writer has, and then its manifest."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
import xxhash

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.runtime import randomness
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.weights.delta.diff import MAX_SHARE, Diff, diff_tensors
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.folder import Destination, Folder
from rollout_fleet.weights.format.blocks import (
    THREADS,
    BlockRange,
    Tensors,
    bytes_in,
    in_parallel,
    merged,
    partition,
)
from rollout_fleet.weights.format.manifest import (
    DELTA_CODEC,
    FORMAT,
    FULL_CODEC,
    MANIFEST_NAME,
    Piece,
    VersionManifest,
    VersionRecord,
    decode_manifest,
    digest_of,
    encode_manifest,
    record_tensors,
    side_file_name,
)
from rollout_fleet.weights.format.tensor_file import build_header
from rollout_fleet.weights.store.claims import CLAIM_NAME, Claim
from rollout_fleet.weights.store.paths import epoch_folder, stored_epochs
from rollout_fleet.weights.store.process_group import ProcessGroup

PIECE_BYTES = 8 * 2**20
_SMALLEST_SHARD, _LARGEST_SHARD = 64 * 2**20, 4 * 2**30
_ALONE = ProcessGroup()


@dataclass(frozen=True)
class Contents:
    tensors: Tensors
    """In a team, each rank can read only its own runs."""
    side_files: Mapping[str, bytes] = field(default_factory=dict)
    probe: Probe | None = None


@dataclass(frozen=True)
class Published:
    manifest: VersionManifest
    contents: Contents


class _RankOutput(msgspec.Struct):
    """What one rank wrote."""

    hashes: dict[str, str]
    files: list[str] = []
    pieces: list[Piece] = []


def reserve_epoch(store: Folder, at_least: int, claim: Claim | None = None) -> int:
    """Takes an epoch whose folder nobody has, so that a new fleet never writes among an old one's files."""
    epoch = max([at_least, *(taken + 1 for taken in stored_epochs(store))])
    record = msgspec.json.encode(claim) if claim else b""
    while epoch_folder(store, epoch).create_once(CLAIM_NAME, record) is not None:
        epoch += 1
    return epoch


def store_version(
    folder: Destination,
    version: WeightVersion,
    contents: Contents,
    base: Published | None = None,
    process_group: ProcessGroup = _ALONE,
) -> Published:
    """Writes a delta from `base` if that is much smaller. Writing the same weights again changes nothing."""
    draft = _Draft(folder, contents, process_group)
    try:
        if base and all(process_group.all_gather(partial(draft.encode, base), bool)):
            shares = process_group.all_gather(draft.write_pieces, _RankOutput)
        else:
            base, shares = None, process_group.all_gather(draft.write_shards, _RankOutput)
        manifest = _describe(version, contents, shares, base)
        process_group.on_rank_zero(lambda: _write_side_files(folder, contents, manifest, base))
    except Exception:
        draft.discard()
        raise

    # If this fails the manifest may be there all the same, so the files stay.
    earlier = process_group.on_rank_zero(lambda: _commit(folder, manifest), VersionManifest)
    if earlier is None:
        return Published(manifest, contents)
    draft.discard()
    process_group.on_rank_zero(lambda: _check_same(earlier, manifest))
    return Published(earlier, contents)


def _commit(folder: Destination, manifest: VersionManifest) -> VersionManifest | None:
    """Returns the manifest that was there first. A write that was retried may have met its own."""
    text = encode_manifest(manifest)
    earlier = folder.create_once(MANIFEST_NAME, text)
    return (
        None if earlier is None or earlier == text else decode_manifest(earlier, f"{folder}/{MANIFEST_NAME}")
    )


def _check_same(earlier: VersionManifest, manifest: VersionManifest) -> None:
    """A run's first version gets a probe by default, which the same weights lack when published again."""
    is_same = (earlier.digest, earlier.side_files) == (manifest.digest, manifest.side_files)
    if not is_same or manifest.probe not in (None, earlier.probe):
        raise BadWeights(
            f"Version {manifest.name} is already published with other contents. Use a higher one."
        )


class _Draft:
    """One rank's files."""

    def __init__(self, folder: Destination, contents: Contents, process_group: ProcessGroup) -> None:
        self._folder = folder
        self._tensors = contents.tensors
        self._ranges = process_group.own_ranges(contents.tensors.ranges)
        self._room = MAX_SHARE * max(bytes_in(self._ranges), contents.tensors.nbytes / process_group.size)
        self._diff: Diff | None = None
        self._names: list[str] = []

    def encode(self, base: Published) -> bool:
        self._diff = diff_tensors(base.contents.tensors, self._tensors, self._ranges, self._room)
        return self._diff is not None

    def write_pieces(self) -> _RankOutput:
        assert self._diff
        batches = _batched(sorted(self._diff.patches.items()))
        return _RankOutput(self._diff.hashes, pieces=in_parallel(self._write_piece, batches, THREADS))

    def write_shards(self) -> _RankOutput:
        self._diff, nbytes = None, bytes_in(self._ranges)
        count = max(min(THREADS, nbytes // _SMALLEST_SHARD), nbytes // _LARGEST_SHARD + 1)
        shards = in_parallel(self._write_shard, filter(None, partition(self._ranges, count)), THREADS)
        return _RankOutput(merged(hashes for _, hashes in shards), files=[name for name, _ in shards])

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            for name in self._names:
                self._folder.remove(name)

    def _write_piece(self, patches: Sequence[tuple[int, bytes]]) -> Piece:
        name, data = self._new_name("patches"), b"".join(patch for _, patch in patches)
        self._folder.write(name, data)
        lengths = tuple((number, len(patch)) for number, patch in patches)
        return Piece(name, xxhash.xxh3_128_hexdigest(data), lengths)

    def _write_shard(self, ranges: Sequence[BlockRange]) -> tuple[str, dict[str, str]]:
        name = self._new_name("safetensors")
        with self._folder.create(name) as write:
            write(build_header(self._tensors.tensor_specs, ranges))

            def write_parts(_: object, parts: Sequence[Bits]) -> None:
                for part in parts:
                    write(part.data)

            return name, merged(map(self._tensors.watched(write_parts).hash_range, ranges))

    def _new_name(self, suffix: str) -> str:
        self._names.append(name := f"{randomness.token_hex(8)}.{suffix}")
        return name


def _batched(patches: Sequence[tuple[int, bytes]]) -> Iterator[list[tuple[int, bytes]]]:
    batch, nbytes = [], 0
    for number, patch in patches:
        batch.append((number, patch))
        nbytes += len(patch)
        if nbytes >= PIECE_BYTES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


def _write_side_files(
    folder: Destination, contents: Contents, manifest: VersionManifest, base: Published | None
) -> None:
    inherited = base.manifest.side_files.values() if base else ()
    for name, content_hash in manifest.side_files.items():
        if content_hash not in inherited:
            folder.create_once(side_file_name(content_hash), contents.side_files[name])


def _describe(
    version: WeightVersion, contents: Contents, shares: Sequence[_RankOutput], base: Published | None
) -> VersionManifest:
    records = record_tensors(contents.tensors.tensor_specs, merged(share.hashes for share in shares))
    return VersionManifest(
        format=FORMAT,
        codec=DELTA_CODEC if base else FULL_CODEC,
        epoch=version.epoch,
        version=version.version,
        digest=digest_of(records),
        tensors=records,
        files=tuple(name for share in shares for name in share.files),
        side_files={name: xxhash.xxh3_128_hexdigest(data) for name, data in contents.side_files.items()},
        base=VersionRecord(base.manifest.epoch, base.manifest.version, base.manifest.digest)
        if base
        else None,
        pieces=tuple(piece for share in shares for piece in share.pieces),
        probe=contents.probe,
    )
