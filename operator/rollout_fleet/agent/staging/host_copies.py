"""The copies that a replica holds, by digest. Methods block, and only one that writes runs at a time.

No copy is trusted for having been written here: whatever is made from one is hashed whole.
"""

import mmap
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollout_fleet.agent.staging.fixed_tensors import FixedTensors
from rollout_fleet.agent.staging.overlay import tensor_specs_of
from rollout_fleet.runtime import clock, randomness
from rollout_fleet.tensors.host_copy import CopyRecord, Extent, HostCopy, Stretch, map_file
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.weights.format.blocks import THREADS, Scratch, Tensors, in_parallel, plan_ranges
from rollout_fleet.weights.format.manifest import digest_of, record_tensors

LEASE_SECONDS = 15
"""A copy that a peer is reading stays for so long after each read, even if this replica has moved on."""
_MOST_LEASES = 4
"""Each child in the peer tree reads one copy at a time, so only those that were read last need stay."""


class HostCopies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._leases: dict[str, float] = {}
        self.fixed = FixedTensors()
        self.held: Mapping[str, HostCopy] = {}
        """Replaced and never changed, so that any thread may read it."""
        folder.mkdir(exist_ok=True)
        for path in folder.glob("*.json"):
            with suppress(OSError, ValueError):
                self._hold(path.stem, msgspec.json.decode(path.read_bytes(), type=CopyRecord))

    def path(self, digest: str) -> Path:
        """What the plugin opens."""
        return self._folder / f"{digest}.json"

    def new_file(self, suffix: str) -> Path:
        return self._folder / f"{randomness.token_hex(16)}.{suffix}"

    def add(self, digest: str, record: CopyRecord) -> None:
        draft = self.new_file("draft")
        draft.write_bytes(msgspec.json.encode(record))
        draft.replace(self.path(digest))
        self._hold(digest, record)

    def open(self, record: CopyRecord) -> HostCopy:
        # A base is mapped once, since a new mapping pays for each page again.
        mapped = [copy.base for copy in self.held.values() if copy.record.base == record.base]
        base = mapped[0] if mapped else map_file(self._folder / record.base, mmap.ACCESS_WRITE)
        return HostCopy(self._folder, record, base)

    def lease(self, digest: str) -> HostCopy | None:
        if copy := self.held.get(digest):
            self._leases[digest] = clock.monotonic() + LEASE_SECONDS
        return copy

    def is_sound(self, digest: str) -> bool:
        """Forgets a copy that does not have its digest."""
        if digest not in self.held:
            return False
        tensors = tensors_of(self.held[digest])
        with suppress(ValueError, IndexError):  # an overlay is damaged
            if digest_of(record_tensors(tensors.tensor_specs, tensors.hash())) == digest:
                return True
        self._forget({digest})
        return False

    def evict_except(self, digests: Collection[str | None]) -> None:
        latest = sorted(self.held, key=lambda digest: self._leases.get(digest, 0))[-_MOST_LEASES:]
        leased = {digest for digest in latest if self._leases.get(digest, 0) > clock.monotonic()}
        self._forget(self.held.keys() - {*digests} - leased)
        for base in {copy.record.base for copy in self.held.values()}:
            self._fold(base)
        records = [copy.record for copy in self.held.values()]
        files = {name for each in records for name in (each.base, *(layer.file for layer in each.overlays))}
        for path in {*self._folder.iterdir()} - {*map(self.path, self.held)}:
            if path.name not in files:
                path.unlink(missing_ok=True)

    def _fold(self, base: str) -> None:
        """Writes into the base each overlay that all of its copies begin with."""
        while True:
            copies = {digest: copy for digest, copy in self.held.items() if copy.record.base == base}
            firsts = {tuple(layer.file for layer in copy.record.overlays[:1]) for copy in copies.values()}
            if len(firsts) != 1 or () in firsts:
                return
            with suppress(ValueError, IndexError):  # the next hash of these copies finds the damage
                _write_first_overlay(next(iter(copies.values())))
            for digest, copy in copies.items():
                self.add(digest, replace(copy.record, overlays=copy.record.overlays[1:]))

    def _hold(self, digest: str, record: CopyRecord) -> None:
        self.held = {**self.held, digest: self.open(record)}

    def _forget(self, digests: Collection[str]) -> None:
        self.held = {digest: copy for digest, copy in self.held.items() if digest not in digests}
        for digest in digests:
            self._leases.pop(digest, None)
            self.path(digest).unlink(missing_ok=True)


def tensors_of(copy: HostCopy) -> Tensors:
    scratch = Scratch()
    return Tensors(
        tensor_specs_of(copy),
        lambda block: block.split(
            copy.read(block.offset, block.offset + block.nbytes, scratch.for_block(block))
        ),
    )


def lay_out(tensor_specs: Mapping[str, TensorSpec]) -> dict[str, Extent]:
    """Where each tensor lies when the model's blocks are laid end to end."""
    extents, end = {}, 0
    for name in (span.name for run in plan_ranges(tensor_specs) for span in run[0].spans):
        start, end = end, end + tensor_specs[name].nbytes
        extents[name] = Extent(tensor_specs[name].dtype, tensor_specs[name].shape, start, end)
    return extents


def _write_first_overlay(copy: HostCopy) -> None:
    def write(stretch: Stretch) -> None:
        indices, _, new = copy.unpack(0, stretch)
        end = stretch.start + (int(indices[-1]) + 1) * stretch.width
        copy.base[stretch.start : end].view(new.dtype)[indices] = new

    in_parallel(write, copy.record.overlays[0].stretches, THREADS)
