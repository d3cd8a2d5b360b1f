"""The versions that a request may be answered by, as its headers say."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.protocol.http import EXACT_VERSION_HEADER, MIN_VERSION_HEADER, BadRequest

_VERSION = re.compile(r"(?:([0-9]{1,10}):)?([0-9]{1,16})")


@dataclass(frozen=True)
class VersionConstraint:
    lowest: WeightVersion = BASE_VERSION
    exact: bool = False

    @classmethod
    def of(cls, headers: Mapping[str, str], epoch: int) -> "VersionConstraint":
        """`epoch` is that of a version that names none."""
        given = [name for name in (MIN_VERSION_HEADER, EXACT_VERSION_HEADER) if name in headers]
        if not given:
            return ANY_VERSION
        if len(given) > 1:
            raise BadRequest(f"Give {MIN_VERSION_HEADER} or {EXACT_VERSION_HEADER}, not both.")
        parts = _VERSION.fullmatch(text := headers[given[0]].strip())
        if parts is None:
            raise BadRequest(f"{given[0]} must be a version such as 42 or 1:42, but it is {text[:40]!a}.")
        return cls(WeightVersion(int(parts[1] or epoch), int(parts[2])), given[0] == EXACT_VERSION_HEADER)

    def headers(self) -> dict[str, str]:
        if self == ANY_VERSION:
            return {}
        return {EXACT_VERSION_HEADER if self.exact else MIN_VERSION_HEADER: str(self.lowest)}

    def allows(self, version: WeightVersion) -> bool:
        return version == self.lowest if self.exact else version >= self.lowest

    def is_passed_by(self, version: WeightVersion) -> bool:
        return self.exact and version > self.lowest


ANY_VERSION = VersionConstraint()
