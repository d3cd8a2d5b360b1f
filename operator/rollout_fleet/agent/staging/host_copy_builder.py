"""Makes a host copy from a checkpoint, checking every byte on the way."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from rollout_fleet.agent.staging.host_copies import HostCopies, lay_out
from rollout_fleet.agent.staging.overlay import OverlayTooLarge, write_overlay
from rollout_fleet.protocol.engine import Layout
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.host_copy import CopyRecord, Overlay
from rollout_fleet.tensors.tensor import is_finite
from rollout_fleet.weights.checkpoint import Checkpoint
from rollout_fleet.weights.checks.fit import check_finite, check_fit, check_tied_head
from rollout_fleet.weights.delta.patches import Patches, patched
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.format.blocks import Block
from rollout_fleet.weights.format.manifest import digest_of, record_tensors
from rollout_fleet.weights.format.tensor_file import write_blocks

_OVERLAY_SHARE = 0.3
"""The most room that a copy's overlays take, as a share of its base."""
_SMALL_BYTES = 2**20


class HostCopyBuilder:
    """For a checkpoint whose pieces are fetched. `tick` is called for each block, and may raise to stop."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        pieces: Path,
        copies: HostCopies,
        layout: Layout | None,
        tick: Callable[[], None],
    ) -> None:
        self._checkpoint = checkpoint
        self._tensor_specs = checkpoint.start.tensor_specs
        self._chain = [Patches(delta, pieces) for delta in checkpoint.deltas]
        self._copies = copies
        self._layout = layout
        self._tick = tick
        self._files: list[Path] = []

    def run(self, expected: str | None, *, in_place: bool) -> tuple[str, CopyRecord]:
        """Returns the digest. An engine that reloads gets a full copy, which it reads the fastest."""
        if self._layout:
            check_fit(self._tensor_specs, self._layout)
        try:
            record, hashes = (self._overlay() if in_place else None) or self._full_copy()
            return self._judge(record, hashes, expected), record
        except BaseException:
            for path in self._files:
                path.unlink(missing_ok=True)
            raise

    def _overlay(self) -> tuple[CopyRecord, dict[str, str]] | None:
        digest = self._checkpoint.held
        if digest is None:
            return None
        parent, path = self._copies.held[digest], self._new_file("overlay")
        taken = sum(path.with_name(overlay.file).stat().st_size for overlay in parent.record.overlays)
        room = max(_SMALL_BYTES, _OVERLAY_SHARE * len(parent.base)) - taken
        try:
            stretches, hashes = write_overlay(path, parent, self._chain, room, self._inspect_changes)
        except OverlayTooLarge:
            path.unlink()
            return None
        overlays = (*parent.record.overlays, Overlay(path.name, digest, stretches))
        return replace(parent.record, overlays=overlays), hashes

    def _full_copy(self) -> tuple[CopyRecord, dict[str, str]]:
        path = self._new_file("base")
        hashes = write_blocks(path, patched(self._checkpoint.start, self._chain).watched(self._inspect))
        return CopyRecord(path.name, lay_out(self._tensor_specs)), hashes

    def _inspect_changes(self, block: Block, new: Bits, parts: list[Bits]) -> None:
        """What has not changed was checked before. A doubtful value is tracked down to its tensor."""
        dtypes = {self._tensor_specs[span.name].dtype for span in block.spans}
        if all(is_finite(dtype, new.view(np.uint8)) for dtype in dtypes):
            self._tick()
        else:
            self._inspect(block, parts)

    def _inspect(self, block: Block, parts: list[Bits]) -> None:
        self._tick()
        if self._layout:
            for span, part in zip(block.spans, parts, strict=True):
                check_finite(span.name, self._tensor_specs[span.name], part, self._layout)

    def _judge(self, copy: CopyRecord, hashes: Mapping[str, str], expected: str | None) -> str:
        records = record_tensors(self._tensor_specs, hashes)
        self._checkpoint.verify(records)
        if self._layout:
            check_tied_head(records, self._layout)
            if self._layout.fixed:
                self._copies.fixed.check(self._copies.open(copy), records, self._layout)
        digest = digest_of(records)
        if expected not in (None, digest):
            raise BadWeights(f"{self._checkpoint.where} has digest {digest}, but {expected} is expected.")
        return digest

    def _new_file(self, suffix: str) -> Path:
        self._files.append(path := self._copies.new_file(suffix))
        return path
