"""The manifest of a published version. It is written last, so its presence marks the version as whole."""

from collections.abc import Mapping

import msgspec
import xxhash

from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.tensor import RawTensor

MANIFEST_NAME = "rollout-fleet.json"
FORMAT = 1
FULL_CODEC = "full"


class TensorRecord(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    hash: str
    """XXH3-128 of the tensor's bytes."""


class VersionManifest(msgspec.Struct, frozen=True):
    format: int
    codec: str
    epoch: int
    version: int
    digest: str
    files: tuple[str, ...]
    tensors: dict[str, TensorRecord]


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
        known = (stamp.format, stamp.codec) == (FORMAT, FULL_CODEC)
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
    return manifest
