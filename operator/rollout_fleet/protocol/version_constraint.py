"""Which weight versions may answer a request, and the headers that say so."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.protocol.http import EXACT_VERSION_HEADER, MIN_VERSION_HEADER, BadRequest

_VERSION = re.compile(r"(?:(?P<epoch>[0-9]{1,10}):)?(?P<number>[0-9]{1,16})")


@dataclass(frozen=True)
class VersionConstraint:
    """Allows `lowest`, and every later version unless it is `exact`."""

    lowest: WeightVersion = BASE_VERSION
    exact: bool = False

    @classmethod
    def of(cls, headers: Mapping[str, str], epoch: int) -> "VersionConstraint":
        """Reads a request's headers, or raises BadRequest. A version that names no epoch is in `epoch`."""
        given = [name for name in (MIN_VERSION_HEADER, EXACT_VERSION_HEADER) if name in headers]
        if not given:
            return ANY_VERSION
        if len(given) > 1:
            raise BadRequest(f"Give {MIN_VERSION_HEADER} or {EXACT_VERSION_HEADER}, not both.")
        (header,) = given
        text = headers[header].strip()
        parts = _VERSION.fullmatch(text)
        if parts is None:
            raise BadRequest(f"{header} must be a version such as 42 or 1:42, but it is {text[:40]!a}.")
        version = WeightVersion(int(parts["epoch"] or epoch), int(parts["number"]))
        return cls(version, exact=header == EXACT_VERSION_HEADER)

    def headers(self) -> dict[str, str]:
        """Returns the headers that pass this constraint on to the next hop."""
        if self == ANY_VERSION:
            return {}
        return {EXACT_VERSION_HEADER if self.exact else MIN_VERSION_HEADER: str(self.lowest)}

    def allows(self, version: WeightVersion) -> bool:
        return version == self.lowest if self.exact else version >= self.lowest

    def is_passed_by(self, version: WeightVersion) -> bool:
        """Returns whether a replica that serves `version` can never satisfy this, as versions only rise."""
        return self.exact and version > self.lowest


ANY_VERSION = VersionConstraint()
