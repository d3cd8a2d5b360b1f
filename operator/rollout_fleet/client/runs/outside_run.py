"""The run of an outside trainer, which speaks another framework's protocol and so names no epoch itself.

A run key stands for the run. The fleet's annotations say which such run holds which epoch. Once anyone else
has claimed a later epoch they no longer match, and that revokes the key.
"""

from rollout_fleet.api.meta import API_GROUP
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import Fenced
from rollout_fleet.protocol.keys import derive_run_key
from rollout_fleet.runtime import randomness

DELTA_BASE_ANNOTATION = f"{API_GROUP}/delta-base"
_EPOCH_ANNOTATION = f"{API_GROUP}/outside-epoch"
_RUN_ANNOTATION = f"{API_GROUP}/outside-run"


class Revoked(Fenced):
    """A rollback or a later run has shut this outside run out."""


async def issue_run_key(api: FleetApi) -> tuple[str, int]:
    """Claims an epoch for a new run, which shuts out any earlier one. Returns the run's key and epoch."""
    token = await api.token()
    nonce = randomness.token_hex(4)

    def annotate(_: RolloutReplica, epoch: int) -> dict[str, str | None]:
        return {
            _EPOCH_ANNOTATION: str(epoch),
            _RUN_ANNOTATION: f"{epoch}-{nonce}",
            DELTA_BASE_ANNOTATION: None,
        }

    epoch = await api.claim_epoch(annotate=annotate)
    return derive_run_key(token, f"{epoch}-{nonce}"), epoch


class OutsideRun:
    """The run behind a call to the bridge. `name` comes from its key, and is None if it sent the token."""

    def __init__(self, api: FleetApi, name: str | None) -> None:
        self._api = api
        self._name = name

    def holds_epoch(self, fleet: RolloutReplica) -> bool:
        """Returns whether the fleet's present epoch is this run's."""
        annotations = fleet.metadata.annotations
        is_outside_epoch = annotations.get(_EPOCH_ANNOTATION) == str(fleet.epoch)
        return is_outside_epoch and annotations.get(_RUN_ANNOTATION) == self._name

    def check(self, fleet: RolloutReplica, *, changes_weights: bool) -> None:
        """Raises `Revoked` unless this run may change the fleet.

        Callers with the token cannot be told apart. So one is let in only while no outside run has ever been
        shut out, and it changes weights only if that takes the fleet from nobody.
        """
        if self.holds_epoch(fleet):
            return
        command = f"`rollout-fleet run-key {self._api.name} -n {self._api.namespace}`"
        if self._name:
            raise Revoked(
                f"This run key is revoked: a rollback or a later run has claimed epoch {fleet.epoch}. "
                f"For a new run, make a key with {command}."
            )
        if _EPOCH_ANNOTATION in fleet.metadata.annotations or (changes_weights and fleet.epoch):
            raise Revoked(
                f"Epoch {fleet.epoch} belongs to a rollback or another run, and the token names no run. "
                f"Give the trainer a key from {command}. To pause or wake by hand, use `rollout-fleet`."
            )

    async def claim_epoch(self) -> int:
        """Moves this run on to a new epoch, unless it has been shut out meanwhile. Its key stays valid."""

        def annotate(fleet: RolloutReplica, epoch: int) -> dict[str, str]:
            self.check(fleet, changes_weights=True)
            return {_EPOCH_ANNOTATION: str(epoch)}

        return await self._api.claim_epoch(annotate=annotate)
