"""Refuses a version that changes a fixed tensor: one that the engine uses, but that no swap writes."""

from collections.abc import Mapping

from rollout_fleet.protocol.engine import Layout
from rollout_fleet.tensors.fixed import checksum, explain_change
from rollout_fleet.tensors.host_copy import HostCopy
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.format.manifest import TensorRecord


class FixedTensors:
    """Checks each version's fixed tensors against the checksums that the engine has for them.

    A draft model's head can be gigabytes, so a tensor is read again only when its record has changed.
    """

    def __init__(self) -> None:
        self._checksums: dict[str, tuple[TensorRecord, str]] = {}

    def check(self, copy: HostCopy, records: Mapping[str, TensorRecord], layout: Layout) -> None:
        """Raises BadWeights if the copy has a fixed tensor that differs from the engine's."""
        for name in sorted(layout.fixed.keys() & records.keys()):
            if self._checksum(copy, name, records[name]) not in layout.fixed[name]:
                raise BadWeights(f"Tensor {explain_change(name)}.")

    def _checksum(self, copy: HostCopy, name: str, record: TensorRecord) -> str:
        known_record, known = self._checksums.get(name, (None, ""))
        if known_record != record:
            extent = copy.record.tensors[name]
            known = checksum(extent.dtype, copy.read(extent.start, extent.end))
            self._checksums[name] = record, known
        return known
