"""The delta codec: a lossless patch from one block's bits to another's.

An RL step changes about 1% of the elements, most of them by one or two units in the last place. So a patch
lists where elements changed and by how much, and its size and the work to apply it follow the change.
docs/weights.md gives the layout.
"""

import struct
import threading
from collections.abc import Sequence

import numpy as np
import zstandard

from rollout_fleet.tensors.dtypes import Bits

_WIDE = -128
_REACH = 2**16
"""The farthest that one entry of a patch can be from the last."""
_COMPARED_BYTES = 2**20
_HEADER = struct.Struct("<IIII")
# The streams are close to random, so short matches cost more than the literals that they replace.
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=8, write_content_size=True
)


class DamagedPatch(ValueError):
    """The bytes are no patch for a block of this size."""


class _Zstd(threading.local):
    """A zstd context may serve only one thread."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(compression_params=_COMPRESSION).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def encode_patch(old: Sequence[Bits], new: Sequence[Bits], width: int) -> bytes:
    """Takes a block's bytes in any number of parts. The patch is empty if nothing changed."""
    indices, steps = _find_changes(old, new, width)
    if not indices.size:
        return b""
    gaps, steps = _bridged(np.diff(indices, prepend=-1) - 1, steps)
    narrow = steps.astype(np.int8)
    is_wide = (narrow != steps.view(f"<i{width}")) | (narrow == _WIDE)
    narrow[is_wide] = _WIDE
    streams = (*_planes(gaps.astype("<u2")), narrow, _planes(steps[is_wide]))
    frames = [_zstd.compress(stream.tobytes()) if stream.size else b"" for stream in streams]
    return _HEADER.pack(*map(len, frames)) + b"".join(frames)


def decode_patch(patch: bytes, nbytes: int, width: int) -> tuple[Bits, Bits]:
    """The places that change, in rising order, and what to add to each."""
    low, high, narrow, planes = (_decompress(frame, nbytes) for frame in _split(patch))
    narrow = narrow.view(np.int8)
    wide = (narrow == _WIDE).nonzero()[0]
    if not 0 < len(low) == len(high) == len(narrow) or len(planes) != len(wide) * width:
        raise DamagedPatch("its parts do not agree")
    strides = np.multiply(high, 256, dtype=np.int32)
    strides += low
    strides[1:] += 1
    indices = strides.cumsum(dtype=np.intp)
    if indices[-1] >= nbytes // width:
        raise DamagedPatch("it changes an element past the block's end")
    steps = narrow.astype(f"<u{width}")
    steps[wide] = planes.reshape(width, -1).T.ravel().view(steps.dtype)
    return indices, steps


def _find_changes(old: Sequence[Bits], new: Sequence[Bits], width: int) -> tuple[Bits, Bits]:
    kind, passed = np.dtype(f"<u{width}"), 0
    indices, steps = [np.empty(0, np.intp)], [np.empty(0, kind)]
    for old_part, new_part in zip(old, new, strict=True):
        for start in range(0, len(new_part), _COMPARED_BYTES):
            before, after = (
                part[start : start + _COMPARED_BYTES].view(kind) for part in (old_part, new_part)
            )
            changed = (before != after).nonzero()[0]
            steps.append(after.take(changed) - before.take(changed))
            indices.append(changed + passed)
            passed += len(after)
    return np.concatenate(indices), np.concatenate(steps)


def _bridged(gaps: Bits, steps: Bits) -> tuple[Bits, Bits]:
    """Crosses each gap that is too long by entries that add nothing."""
    if gaps.max() < _REACH:
        return gaps, steps
    before = np.repeat(np.arange(len(gaps)), gaps // _REACH)
    return np.insert(gaps % _REACH, before, _REACH - 1), np.insert(steps, before, 0)


def _planes(values: Bits) -> Bits:
    return values.view(np.uint8).reshape(-1, values.itemsize).T


def _split(patch: bytes) -> list[memoryview]:
    lengths = _HEADER.unpack_from(patch) if len(patch) >= _HEADER.size else ()
    if _HEADER.size + sum(lengths) != len(patch):
        raise DamagedPatch("its length is not what its header says")
    frames, rest = [], memoryview(patch)[_HEADER.size :]
    for length in lengths:
        frames.append(rest[:length])
        rest = rest[length:]
    return frames


def _decompress(frame: memoryview, limit: int) -> Bits:
    try:
        if frame and not 0 < zstandard.frame_content_size(frame) <= limit:
            raise DamagedPatch("it claims more data than a block can hold")
        return np.frombuffer(_zstd.decompress(frame) if frame else b"", np.uint8)
    except zstandard.ZstdError as error:
        raise DamagedPatch(str(error)) from error
