"""Finds the weights that a rollback goes back to, or that a fleet is pinned to."""

import logging

from rollout_fleet.api.storage import WeightStore
from rollout_fleet.api.uris import TRANSFER_SCHEME, UPLOAD_SCHEME, scheme_of
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.errors import FleetError
from rollout_fleet.protocol.replica import BASE_UPDATE
from rollout_fleet.protocol.target_history import HISTORY, TargetHistory
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.manifest import MANIFEST_NAME
from rollout_fleet.weights.importers import skyrl
from rollout_fleet.weights.store.claims import read_claim
from rollout_fleet.weights.store.paths import (
    epoch_folder,
    folder_at,
    open_store,
    stored_epochs,
    version_folder,
)

log = logging.getLogger("rollout_fleet")


def find_source(
    ledger: TargetHistory, store: WeightStore | None, version: int, epoch: int | None
) -> SyncSource:
    """Without `epoch`, the latest target that had that number."""
    updates = [entry.update for entry in reversed(ledger.entries)]
    # In a full ledger, a run's own version 0 may have dropped out, and the base model is not that.
    if epoch == 0 or len(updates) < HISTORY:
        updates.append(BASE_UPDATE)
    for update in updates:
        if update.version.version == version and epoch in (None, update.version.epoch):
            return (
                SyncSource(uri=update.uri, digest=update.digest, delta_base=update.delta_base)
                if update.uri
                else SyncSource(base_model=True)
            )
    if epoch is None or store is None or len(ledger.entries) < HISTORY:
        advice = (
            " If it is in the weight store, give its epoch too." if len(ledger.entries) == HISTORY else ""
        )
        name = version if epoch is None else WeightVersion(epoch, version)
        raise FleetError(f"Version {name} is not among the fleet's last {HISTORY} targets.{advice}")
    return SyncSource(uri=version_folder(open_store(store.uri), WeightVersion(epoch, version)).uri)


def find_stored(store: WeightStore | None, version: int, epoch: int | None) -> SyncSource:
    """Without `epoch`, it takes access to the store to find one."""
    if store is None:
        raise FleetError(
            "This fleet has no store. Give it the spec.weightStore of the fleet that is trained."
        )
    folder = open_store(store.uri)
    if epoch is None:
        try:
            epoch = _find_epoch(folder, version)
        except OSError as error:
            raise FleetError(
                f"Give the version's epoch, since {store.uri} cannot be read: {error}"
            ) from error
    return SyncSource(uri=version_folder(folder, WeightVersion(epoch, version)).uri)


def _find_epoch(store: Folder, version: int) -> int:
    """Returns the epoch of the latest run's `version`, and raises unless it is clear which run that is.

    A run that resumed from a later step continues the epochs before it. One that began at this number or
    below has a version of its own under it, or will have, so no earlier epoch can stand in.
    """
    epochs = [each for each in stored_epochs(store) if _has_versions(epoch_folder(store, each))]
    claims = {each: read_claim(store, each) for each in epochs}
    holders = [
        each for each in epochs if version_folder(store, WeightVersion(each, version)).has(MANIFEST_NAME)
    ]
    if not holders:
        raise FleetError(
            f"No version {version} was found in {store.uri}. Publish it with keep=True, and give its "
            "epoch if the store cannot be read from here."
        )
    fleets = {claim.fleet for claim in claims.values() if claim}
    restarts = [each for each, claim in claims.items() if claim and claim.first_version <= version]
    if len(fleets) > 1:
        doubt = f"the fleets {', '.join(sorted(fleets))} all publish there"
    elif restarts and restarts[-1] > holders[-1]:
        doubt = f"the later run of epoch {restarts[-1]} has no such version"
    elif len(holders) > 1 and not all(claims[each] for each in holders):
        doubt = "the store does not say whose they are"
    else:
        return holders[-1]
    places = (f"epoch {each}" + (f" of {claim.fleet}" if (claim := claims[each]) else "") for each in holders)
    raise FleetError(
        f"Version {version} is in {store.uri} under {' and '.join(places)}, but {doubt}. "
        "Give the epoch that you mean."
    )


def _has_versions(epoch: Folder) -> bool:
    return any(name.startswith("version-") for name in epoch.names())


def check_present(source: SyncSource, store: WeightStore | None) -> bool:
    """Raises if the weights are not in the store. Returns whether it could look.

    A rollback fences the trainer even if it then fails, so it looks first.
    """
    if source.uri and (store is None or scheme_of(source.uri) in (UPLOAD_SCHEME, TRANSFER_SCHEME)):
        raise FleetError(
            "Nothing was changed, since that version was never in a weight store. Publish it again from a "
            "checkpoint, and set spec.weightStore to be able to roll back."
        )
    if source.uri and store:
        try:
            if (folder := open_store(store.uri)).names():
                _open(folder, source.uri, source.delta_base)
                return True
        except BadWeights as error:
            raise FleetError(f"Nothing was changed, since those weights cannot be read: {error}") from error
        except OSError as error:
            log.warning("Could not check the weights before rolling back: %s", error)
    return False


def _open(store: Folder, uri: str, delta_base: str | None) -> None:
    folder = folder_at(store, uri)
    if skyrl.is_delta(folder):
        skyrl.open_deltas(folder, folder_at(store, delta_base) if delta_base else None, lambda _: None)
    else:
        open_checkpoint(folder)
