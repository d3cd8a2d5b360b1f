"""What a store records beside the versions: whose each epoch is, and which versions other fleets serve."""

import msgspec

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.store.paths import epoch_folder

CLAIM_NAME = "claimed"
FORMAT = 1
_PINS = "pins"


class Claim(msgspec.Struct, frozen=True):
    """The run that has taken an epoch of the store."""

    fleet: str
    """As namespace/name."""
    first_version: int
    format: int = FORMAT


def read_claim(store: Folder, epoch: int) -> Claim | None:
    """Returns None for an epoch whose writer left no record, as `rollout-fleet weights pack` does."""
    folder = epoch_folder(store, epoch)
    try:
        return msgspec.json.decode(folder.read(CLAIM_NAME), type=Claim) if folder.has(CLAIM_NAME) else None
    except (msgspec.DecodeError, RecursionError):
        return None


def add_pin(store: Folder, version: WeightVersion, fleet_uid: str) -> None:
    (epoch_folder(store, version.epoch) / _PINS).create_once(f"{version.version}.{fleet_uid}", b"")


def remove_pin(store: Folder, version: WeightVersion, fleet_uid: str) -> None:
    (epoch_folder(store, version.epoch) / _PINS).remove(f"{version.version}.{fleet_uid}")


def read_pins(store: Folder, epoch: int) -> set[WeightVersion]:
    numbers = (name.partition(".")[0] for name in (epoch_folder(store, epoch) / _PINS).names())
    return {WeightVersion(epoch, int(number)) for number in numbers if number.isdecimal()}
