"""Where a version lies in a store."""

from pathlib import Path

from rollout_fleet.api.version import WeightVersion


def epoch_folder(store: Path, epoch: int) -> Path:
    return store / f"epoch-{epoch}"


def version_folder(store: Path, version: WeightVersion) -> Path:
    return epoch_folder(store, version.epoch) / f"version-{version.version}"


def snapshot_folder(store: Path, version: WeightVersion) -> Path:
    """A full copy of a version that was published as a delta. Most versions have none."""
    return epoch_folder(store, version.epoch) / f"snapshot-{version.version}"
