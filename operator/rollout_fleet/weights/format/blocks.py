"""A model as a row of blocks, which are the unit of all work on it: hashing, encoding, copying.

A block is large enough that Python's share of the work is small, and small enough to stay in the CPU's cache
between steps. Patches are made for blocks, so this layout is part of the format; docs/weights.md has it.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.tensor import RawTensor, TensorSpec

T = TypeVar("T")
R = TypeVar("R")

BLOCK_BYTES = 8 * 2**20
THREADS = min(32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
NETWORK_THREADS = max(THREADS, 8)


class Span(NamedTuple):
    """Some of one tensor's bytes."""

    name: str
    start: int
    end: int


@dataclass(frozen=True)
class Block:
    number: int
    offset: int
    """Of its first byte, with all the model's blocks laid end to end."""
    nbytes: int
    width: int
    spans: tuple[Span, ...]

    def split(self, data: Bits) -> list[Bits]:
        parts = []
        for span in self.spans:
            parts.append(data[: span.end - span.start])
            data = data[span.end - span.start :]
        return parts


BlockRange = tuple[Block, ...]
"""Blocks that hold whole tensors between them: one block of small tensors, or those of one large tensor."""

_Visit = Callable[[Block, list[Bits]], None]


@dataclass(frozen=True)
class Tensors:
    tensor_specs: Mapping[str, TensorSpec]
    read: Callable[[Block], list[Bits]]
    """The bytes of each of a block's spans. They are good until the same thread reads again."""
    threads: int = THREADS

    @classmethod
    def of(cls, tensors: Mapping[str, RawTensor], threads: int = THREADS) -> "Tensors":
        def read(block: Block) -> list[Bits]:
            return [tensors[name].read(start, end) for name, start, end in block.spans]

        return cls({name: tensor.spec for name, tensor in tensors.items()}, read, threads)

    @property
    def ranges(self) -> tuple[BlockRange, ...]:
        return plan_ranges(self.tensor_specs)

    @property
    def nbytes(self) -> int:
        return bytes_in(self.ranges)

    def watched(self, visit: _Visit) -> "Tensors":
        """`visit` sees each block as it is read, and may raise to stop the work."""

        def read(block: Block) -> list[Bits]:
            visit(block, parts := self.read(block))
            return parts

        return replace(self, read=read)

    def hash_range(self, run: BlockRange) -> dict[str, str]:
        hashers = {span.name: xxhash.xxh3_128() for span in run[0].spans}
        for block in run:
            for span, part in zip(block.spans, self.read(block), strict=True):
                hashers[span.name].update(part.data)
        return {name: hasher.hexdigest() for name, hasher in hashers.items()}

    def hash(self, ranges: Iterable[BlockRange] | None = None) -> dict[str, str]:
        """Reads each block once, on all cores."""
        longest_first = sorted(self.ranges if ranges is None else ranges, key=len, reverse=True)
        return merged(in_parallel(self.hash_range, longest_first, self.threads))


class Scratch(threading.local):
    """One block's room for each thread, since fresh memory costs more than the copy into it."""

    _room: Bits | None = None

    def for_block(self, block: Block) -> Bits:
        if self._room is None:
            self._room = np.empty(BLOCK_BYTES, np.uint8)
        return self._room[: block.nbytes]


def plan_ranges(tensor_specs: Mapping[str, TensorSpec]) -> tuple[BlockRange, ...]:
    return _plan_ranges(tuple(tensor_specs.items()))


@lru_cache(maxsize=4)
def _plan_ranges(tensor_specs: tuple[tuple[str, TensorSpec], ...]) -> tuple[BlockRange, ...]:
    bundles: list[tuple[int, list[Span]]] = []
    filled = 0
    # Wide dtypes go first, so that every tensor is aligned.
    for name, spec in sorted(tensor_specs, key=lambda item: (-item[1].width, item[0])):
        if not bundles or bundles[-1][0] != spec.width or filled + spec.nbytes > BLOCK_BYTES:
            bundles.append((spec.width, []))
            filled = 0
        bundles[-1][1].append(Span(name, 0, spec.nbytes))
        filled += spec.nbytes

    ranges, number, offset = [], 0, 0
    for width, whole in bundles:
        name, _, size = whole[0]
        cuts = [(Span(name, at, min(at + BLOCK_BYTES, size)),) for at in range(0, size, BLOCK_BYTES)]
        run = []
        for spans in cuts if size > BLOCK_BYTES else [tuple(whole)]:
            run.append(Block(number, offset, sum(span.end - span.start for span in spans), width, spans))
            number, offset = number + 1, offset + run[-1].nbytes
        ranges.append(tuple(run))
    return tuple(ranges)


def bytes_in(ranges: Iterable[BlockRange]) -> int:
    return sum(block.nbytes for run in ranges for block in run)


def partition(ranges: Sequence[BlockRange], hands: int) -> list[list[BlockRange]]:
    """Shares of about equal size, each in the model's order. The same runs always give the same shares."""
    shares: list[list[BlockRange]] = [[] for _ in range(hands)]
    loads = np.zeros(hands, np.int64)
    for run in sorted(ranges, key=lambda run: -bytes_in([run])):
        lightest = int(loads.argmin())
        shares[lightest].append(run)
        loads[lightest] += bytes_in([run])
    return [sorted(share, key=lambda run: run[0].number) for share in shares]


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Each thread takes its own next item. A future for each would wake the caller, which takes the GIL."""
    waiting, results = deque(enumerate(items)), {}

    def drain() -> None:
        try:
            while True:
                try:
                    place, item = waiting.popleft()
                except IndexError:
                    return
                results[place] = work(item)
        finally:
            waiting.clear()

    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(drain) for _ in range(min(threads, len(waiting)) - 1)]
        drain()
        for other in others:
            other.result()
    return [results[place] for place in range(len(results))]


def merged(parts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    return {name: value for part in parts for name, value in part.items()}
