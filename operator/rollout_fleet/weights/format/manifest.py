"""The manifest of a published version. It is written last, so its presence marks the version as whole."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
import xxhash

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.weights.errors import BadWeights

MANIFEST_NAME = "rollout-fleet.json"
FORMAT = 1
FULL_CODEC = "full"
DELTA_CODEC = "gaps-zstd"
MAX_PIECE_BYTES = 64 * 2**20
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Hash = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
"""XXH3-128."""


class TensorRecord(TensorSpec, frozen=True):
    hash: _Hash


class Piece(msgspec.Struct, frozen=True):
    """A file of patches, laid end to end."""

    file: str
    hash: _Hash
    patches: tuple[tuple[_Count, _Count], ...]
    """The number of each one's block, and its length."""

    @property
    def nbytes(self) -> int:
        return sum(length for _, length in self.patches)


class VersionRecord(msgspec.Struct, frozen=True):
    epoch: _Count
    version: _Count
    digest: _Hash

    @property
    def name(self) -> WeightVersion:
        return WeightVersion(self.epoch, self.version)


class VersionManifest(VersionRecord, frozen=True, omit_defaults=True):
    format: int
    codec: str
    tensors: dict[str, TensorRecord]
    """Of the whole version, whether it is stored in full or as a delta."""
    files: tuple[str, ...] = ()
    side_files: dict[str, _Hash] = {}
    """The hash of each by its name. A delta stores only those that differ from its base's."""
    base: VersionRecord | None = None
    pieces: tuple[Piece, ...] = ()
    probe: Probe | None = None

    @property
    def piece_bytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


class _Stamp(msgspec.Struct):
    format: int
    codec: str


def side_file_name(content_hash: str) -> str:
    """Named by its contents, so that a second writer of the same version cannot spoil the first's."""
    return f"{content_hash}.side"


def record_tensors(
    tensor_specs: Mapping[str, TensorSpec], hashes: Mapping[str, str]
) -> dict[str, TensorRecord]:
    return {name: TensorRecord(spec.dtype, spec.shape, hashes[name]) for name, spec in tensor_specs.items()}


def digest_of(records: Mapping[str, TensorRecord]) -> str:
    """Names the contents alone: it does not depend on how tensors are ordered or spread over files."""
    rows = [(name, record.dtype, record.shape, record.hash) for name, record in sorted(records.items())]
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(rows))


def encode_manifest(manifest: object) -> bytes:
    fields = msgspec.json.decode(msgspec.json.encode(manifest))
    return msgspec.json.encode(fields | {"checksum": _checksum(fields)})


def _checksum(fields: Mapping[str, object]) -> str:
    """Of every other field, known or not, however the JSON is laid out."""
    others = {name: value for name, value in fields.items() if name != "checksum"}
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(others, order="sorted"))


def decode_manifest(text: bytes, where: object) -> VersionManifest:
    try:
        stamp = msgspec.json.decode(text, type=_Stamp)
        known = stamp.format == FORMAT and stamp.codec in (FULL_CODEC, DELTA_CODEC)
        manifest = msgspec.json.decode(text, type=VersionManifest) if known else None
        fields = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise BadWeights(f"{where} is damaged: {error}.") from error
    if manifest is None:
        raise BadWeights(
            f"{where} has format {stamp.format} and codec {stamp.codec[:32]}, which this release "
            "cannot read. Upgrade Rollout Fleet."
        )
    if fields.get("checksum") != _checksum(fields):
        raise BadWeights(f"{where} is damaged: it does not match its checksum.")
    if digest_of(manifest.tensors) != manifest.digest:
        raise BadWeights(f"{where} is damaged: its digest does not match its list of tensors.")
    if (manifest.codec == DELTA_CODEC) != (manifest.base is not None):
        raise BadWeights(f"{where} is damaged: a delta, and only a delta, names its base.")
    if any(piece.nbytes > MAX_PIECE_BYTES for piece in manifest.pieces):
        raise BadWeights(f"{where} is damaged: a piece is larger than {MAX_PIECE_BYTES // 2**20} MiB.")
    return manifest
