"""Refuses a version that changes a tensor which the engine uses, but which no swap writes."""

from collections.abc import Mapping

from rollout_fleet.protocol.engine import Layout
from rollout_fleet.tensors.fixed import checksum, explain_change
from rollout_fleet.tensors.host_copy import HostCopy
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.format.manifest import TensorRecord


class FixedTensors:
    """A prediction head can be gigabytes, so each tensor is read again only when its record has changed."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[TensorRecord, str]] = {}

    def check(self, copy: HostCopy, records: Mapping[str, TensorRecord], layout: Layout) -> None:
        for name in sorted(layout.fixed.keys() & records.keys()):
            if name not in self._last or self._last[name][0] != records[name]:
                extent = copy.record.tensors[name]
                self._last[name] = records[name], checksum(extent.dtype, copy.read(extent.start, extent.end))
            if self._last[name][1] not in layout.fixed[name]:
                raise BadWeights(f"Tensor {explain_change(name)}.")
