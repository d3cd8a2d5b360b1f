"""The manifest of a published version. It is written last, so its presence marks the version as whole."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
import xxhash

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.tensor import RawTensor

MANIFEST_NAME = "rollout-fleet.json"
FORMAT = 1
FULL_CODEC = "full"
DELTA_CODEC = "gaps-zstd"
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class TensorRecord(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    hash: str
    """XXH3-128 of the tensor's bytes."""


class PatchRecord(msgspec.Struct, frozen=True):
    file: str
    offset: _Count
    length: _Count


class VersionRecord(msgspec.Struct, frozen=True):
    epoch: _Count
    version: _Count
    digest: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]

    @property
    def name(self) -> WeightVersion:
        return WeightVersion(self.epoch, self.version)


class VersionManifest(VersionRecord, frozen=True, omit_defaults=True):
    format: int
    codec: str
    files: tuple[str, ...]
    tensors: dict[str, TensorRecord]
    """Of the whole version, whether it is stored in full or as a delta."""
    side_files: dict[str, str] = {}
    """The hash of each by its name. A delta stores only those that differ from its base's."""
    base: VersionRecord | None = None
    patches: dict[str, PatchRecord] = {}


class _Stamp(msgspec.Struct):
    format: int
    codec: str


def record_tensors(tensors: Mapping[str, RawTensor], hashes: Mapping[str, str]) -> dict[str, TensorRecord]:
    return {name: TensorRecord(tensor.dtype, tensor.shape, hashes[name]) for name, tensor in tensors.items()}


def digest_of(records: Mapping[str, TensorRecord]) -> str:
    """Names the contents alone: it does not depend on how tensors are ordered or spread over files."""
    rows = [(name, record.dtype, record.shape, record.hash) for name, record in sorted(records.items())]
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(rows))


def decode_manifest(text: bytes, where: object) -> VersionManifest:
    try:
        stamp = msgspec.json.decode(text, type=_Stamp)
        known = stamp.format == FORMAT and stamp.codec in (FULL_CODEC, DELTA_CODEC)
        manifest = msgspec.json.decode(text, type=VersionManifest) if known else None
    except (ValueError, RecursionError) as error:
        raise BadWeights(f"{where} is damaged: {error}.") from error
    if manifest is None:
        raise BadWeights(
            f"{where} has format {stamp.format} and codec {stamp.codec[:32]}, which this release "
            "cannot read. Upgrade Rollout Fleet."
        )
    if digest_of(manifest.tensors) != manifest.digest:
        raise BadWeights(f"{where} is damaged: its digest does not match its list of tensors.")
    if (manifest.codec == DELTA_CODEC) != (manifest.base is not None):
        raise BadWeights(f"{where} is damaged: a delta, and only a delta, names its base.")
    return manifest
