"""The delta codec: a lossless patch from one block's bits to another's.

An RL step changes about 1% of the elements, most of them by one or two units in the last place. So a patch
lists where elements changed and by how much, and both its size and the work to apply it follow the change.

A patch is a header of four lengths, and then four zstd frames:

1. the low byte of each gap, which is the number of unchanged elements before a changed one;
2. the high byte of each gap;
3. each step, which is the new bit pattern minus the old, as one signed byte;
4. the steps that do not fit in a byte, with all their first bytes, then all their second bytes, and so on.
"""

import struct
import threading
from collections.abc import Sequence

import numpy as np
import zstandard

from rollout_fleet.tensors.dtypes import Bits

_WIDE = -128
"""Stands in the third frame for a step that is in the fourth."""
_REACH = 2**16
"""The farthest that one entry of a patch can be from the one before."""
_COMPARED_BYTES = 2**20
"""How much is compared at once, so that the temporary arrays stay in the CPU's cache."""
_HEADER = struct.Struct("<IIII")
# The streams are close to random, so short matches cost more than the literals that they replace.
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=8, write_content_size=True
)


class DamagedPatch(ValueError):
    """The bytes are not a valid patch for a block of this size."""


class _Zstd(threading.local):
    """A compressor and a decompressor for each thread, since zstd's contexts cannot be shared."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(compression_params=_COMPRESSION).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def encode_patch(old: Sequence[Bits], new: Sequence[Bits], width: int) -> bytes:
    """Returns the patch between two blocks, each given in parts. It is empty if nothing changed."""
    indices, steps = _find_changes(old, new, width)
    if not indices.size:
        return b""
    gaps, steps = _split_long_gaps(np.diff(indices, prepend=-1) - 1, steps)
    narrow = steps.astype(np.int8)
    is_wide = (narrow != steps.view(f"<i{width}")) | (narrow == _WIDE)
    narrow[is_wide] = _WIDE
    low, high = _byte_planes(gaps.astype("<u2"))
    streams = (low, high, narrow, _byte_planes(steps[is_wide]))
    frames = [_zstd.compress(stream.tobytes()) if stream.size else b"" for stream in streams]
    return _HEADER.pack(*map(len, frames)) + b"".join(frames)


def decode_patch(patch: bytes, nbytes: int, width: int) -> tuple[Bits, Bits]:
    """Returns the rising indices of the elements that change in a block, and the step to add to each."""
    low, high, narrow, planes = (_decompress(frame, nbytes) for frame in _split_frames(patch))
    narrow = narrow.view(np.int8)
    wide = (narrow == _WIDE).nonzero()[0]
    if not 0 < len(low) == len(high) == len(narrow) or len(planes) != len(wide) * width:
        raise DamagedPatch("its parts do not agree")

    # Each index is the one before, plus its gap, plus one.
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
    """Returns the index and the step of every element that differs."""
    dtype = np.dtype(f"<u{width}")
    indices = [np.empty(0, np.intp)]
    steps = [np.empty(0, dtype)]
    compared = 0
    for old_part, new_part in zip(old, new, strict=True):
        for start in range(0, len(new_part), _COMPARED_BYTES):
            before = old_part[start : start + _COMPARED_BYTES].view(dtype)
            after = new_part[start : start + _COMPARED_BYTES].view(dtype)
            changed = (before != after).nonzero()[0]
            steps.append(after.take(changed) - before.take(changed))
            indices.append(changed + compared)
            compared += len(after)
    return np.concatenate(indices), np.concatenate(steps)


def _split_long_gaps(gaps: Bits, steps: Bits) -> tuple[Bits, Bits]:
    """Returns gaps that all fit in two bytes. A longer one is crossed by extra entries with a step of 0."""
    if gaps.max() < _REACH:
        return gaps, steps
    before = np.repeat(np.arange(len(gaps)), gaps // _REACH)
    return np.insert(gaps % _REACH, before, _REACH - 1), np.insert(steps, before, 0)


def _byte_planes(values: Bits) -> Bits:
    """Returns a row for each byte of the values. Like bytes compress better side by side."""
    return values.view(np.uint8).reshape(-1, values.itemsize).T


def _split_frames(patch: bytes) -> list[memoryview]:
    lengths = _HEADER.unpack_from(patch) if len(patch) >= _HEADER.size else ()
    if _HEADER.size + sum(lengths) != len(patch):
        raise DamagedPatch("its length is not what its header says")
    frames, rest = [], memoryview(patch)[_HEADER.size :]
    for length in lengths:
        frames.append(rest[:length])
        rest = rest[length:]
    return frames


def _decompress(frame: memoryview, limit: int) -> Bits:
    """Returns a frame's contents, unless it would unpack to more than `limit` bytes."""
    if not frame:
        return np.empty(0, np.uint8)
    try:
        if not 0 < zstandard.frame_content_size(frame) <= limit:
            raise DamagedPatch("it claims more data than a block can hold")
        return np.frombuffer(_zstd.decompress(frame), np.uint8)
    except zstandard.ZstdError as error:
        raise DamagedPatch(str(error)) from error
