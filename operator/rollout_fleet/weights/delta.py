"""The delta codec: a lossless patch from one tensor's bits to another's.

An RL step changes about 1% of the elements, most of them by one or two units in the last place. So a patch
lists where elements changed and by how much, and its size and the work to apply it follow the change.
docs/weights.md gives the layout.
"""

import struct
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

Unsigned = NDArray[Any]
"""Bit patterns, as unsigned integers of the dtype's width."""

_ESCAPE = 255
_BLOCK_HEADER = struct.Struct("<III")
# The streams are close to random, so short matches cost more than the literals that they replace.
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=8, write_content_size=True
)


class DamagedPatch(ValueError):
    """The bytes are no patch for a tensor of this size."""


class _Zstd(threading.local):
    """A zstd context may serve only one thread."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(compression_params=_COMPRESSION).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstd = _Zstd()


def encode_block(old: memoryview, new: memoryview, item_bytes: int) -> bytes:
    before, after = (np.frombuffer(chunk, f"<u{item_bytes}") for chunk in (old, new))
    changed = np.flatnonzero(before != after)
    if not changed.size:
        return _BLOCK_HEADER.pack(0, 0, 0)
    steps = _zigzag(after.take(changed) - before.take(changed))
    wide = steps[steps >= _ESCAPE]
    streams = (
        _escaped_gaps(changed),
        np.minimum(steps, _ESCAPE).astype(np.uint8),
        wide.view(np.uint8).reshape(-1, item_bytes).T,
    )
    frames = [_zstd.compress(stream.tobytes()) if stream.size else b"" for stream in streams]
    return _BLOCK_HEADER.pack(*map(len, frames)) + b"".join(frames)


def apply_patch(patch: bytes, base: Iterable[memoryview], item_bytes: int) -> Iterator[memoryview]:
    """Yields the new tensor's chunks, one for each of `base`, which stays as it is."""
    rest = memoryview(patch)
    for chunk in base:
        frames, rest = _split_block(rest)
        if any(frames):
            values = np.frombuffer(chunk, f"<u{item_bytes}").copy()
            changed, steps = _decode_block(frames, values)
            values[changed] += steps
            chunk = values.view(np.uint8).data
        yield chunk
    if rest:
        raise DamagedPatch("it goes on past the tensor's end")


def largest_patch(tensor_bytes: int) -> int:
    """A bound that no true patch reaches: each element takes at most two bytes more than its own."""
    return 4 * tensor_bytes + 1024


def _split_block(patch: memoryview) -> tuple[list[memoryview], memoryview]:
    if len(patch) < _BLOCK_HEADER.size:
        raise DamagedPatch("it ends before the tensor does")
    frames, rest = [], patch[_BLOCK_HEADER.size :]
    for length in _BLOCK_HEADER.unpack_from(patch):
        if length > len(rest):
            raise DamagedPatch("a block is cut short")
        frames.append(rest[:length])
        rest = rest[length:]
    return frames, rest


def _decode_block(frames: list[memoryview], values: Unsigned) -> tuple[NDArray[np.intp], Unsigned]:
    """The places that change, and what to add to each."""
    gaps, narrow, planes = (_decompress(frame, values.nbytes) for frame in frames)
    is_change = gaps != _ESCAPE
    changed = (gaps + is_change).astype(np.intp).cumsum().compress(is_change) - 1
    is_wide = narrow == _ESCAPE
    if len(changed) != len(narrow) or len(planes) != np.count_nonzero(is_wide) * values.itemsize:
        raise DamagedPatch("the parts of a block do not agree")
    if changed.size and changed[-1] >= values.size:
        raise DamagedPatch("it changes an element past the tensor's end")
    steps = narrow.astype(values.dtype)
    if planes.size:
        steps[is_wide] = (
            np.ascontiguousarray(planes.reshape(values.itemsize, -1).T).view(values.dtype).ravel()
        )
    return changed, (steps >> 1) ^ -(steps & 1)


def _decompress(frame: memoryview, limit: int) -> NDArray[np.uint8]:
    try:
        if frame and not 0 < zstandard.frame_content_size(frame) <= limit:
            raise DamagedPatch("a block claims more data than it can hold")
        return np.frombuffer(_zstd.decompress(frame) if frame else b"", np.uint8)
    except zstandard.ZstdError as error:
        raise DamagedPatch(str(error)) from error


def _zigzag(differences: Unsigned) -> Unsigned:
    """Numbers the signed differences 0, -1, 1, -2, ... so that small ones stay small."""
    zigzagged: Unsigned = (differences << 1) ^ -(differences >> (8 * differences.itemsize - 1))
    return zigzagged


def _escaped_gaps(changed: NDArray[np.intp]) -> NDArray[np.uint8]:
    """A byte below 255 skips that many elements and changes the next. A 255 only skips."""
    skips = changed.copy()
    skips[1:] -= changed[:-1] + 1
    escapes = skips // _ESCAPE
    ends = (escapes + 1).cumsum() - 1
    gaps = np.full(ends[-1] + 1, _ESCAPE, np.uint8)
    gaps[ends] = (skips - escapes * _ESCAPE).astype(np.uint8)
    return gaps
