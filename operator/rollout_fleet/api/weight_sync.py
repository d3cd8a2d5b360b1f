"""The WeightSync resource: a request that a fleet serve one version."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import ConfigDict, Field

from rollout_fleet.api.meta import CountOrPercent, Metadata, Model, Resource, Status, rules
from rollout_fleet.api.uris import UPLOAD_SCHEME, Uri, uri_rules
from rollout_fleet.api.version import WeightVersion

TimeoutSeconds = Annotated[int, Field(ge=1, le=86_400)]

MAX_TIMED_SYNCS = 200


class InFlightPolicy(StrEnum):
    RECOMPUTE = "Recompute"
    KEEP = "Keep"
    DRAIN = "Drain"
    ABORT = "Abort"


class ApplyMethod(StrEnum):
    IN_PLACE = "InPlace"
    RELOAD = "Reload"
    ADAPTER = "Adapter"
    TRANSFER = "Transfer"


class SyncPhase(StrEnum):
    PENDING = "Pending"
    PROVING = "Proving"
    ROLLING_OUT = "RollingOut"
    COMPLETE = "Complete"
    FAILED = "Failed"
    SUPERSEDED = "Superseded"

    @property
    def is_final(self) -> bool:
        return self in (SyncPhase.COMPLETE, SyncPhase.FAILED, SyncPhase.SUPERSEDED)


class FleetRef(Model):
    name: str = Field(min_length=1, max_length=63)


class TransferSource(Model):
    group: str = Field(pattern="^[0-9a-f]{32}$")
    """Names the replicas that have joined the trainer, as the gateway answered when they did."""
    replicas: int = Field(ge=1)
    """How many joined. A transfer begins only if all of them are there."""


class SyncSource(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "[has(self.uri), has(self.transfer), has(self.baseModel) && self.baseModel]"
                ".exists_one(given, given)",
                "Give either uri, a folder in the fleet's weight store, or transfer, or baseModel: true.",
            ),
            ("!has(self.digest) || has(self.uri)", "A digest goes with a uri. Remove it."),
        )
    )

    uri: Uri | None = Field(default=None, json_schema_extra=rules(*uri_rules(UPLOAD_SCHEME)))
    """A published version, a Hugging Face folder of safetensors files or a PEFT adapter, inside the store."""
    delta_base: Uri | None = Field(default=None, json_schema_extra=rules(*uri_rules()))
    """Where SkyRL's deltas begin, if uri holds one. The default is the folder named base beside it."""
    digest: str | None = Field(
        default=None,
        max_length=64,
        json_schema_extra=rules(
            ("self.matches('^[0-9a-f]{32}$')", "Give the 32 hex digits of the version's manifest, or none.")
        ),
    )
    """If given, weights with any other digest are refused."""
    base_model: bool | None = None
    """Goes back to the weights of the fleet's spec.model."""
    transfer: TransferSource | None = None
    """The trainer sends the weights straight to the engines, while all of them are paused."""


class WeightSyncSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("self == oldSelf", "A WeightSync cannot change. Create another one with a higher version."),
            (
                "self.epoch > 0 || self.version > 0",
                "Version 0 of epoch 0 is the fleet's spec.model. Give a version or an epoch above 0.",
            ),
        )
    )

    rollout_replica_ref: FleetRef
    """The fleet, in the same namespace."""
    version: int = Field(ge=0, le=2**53)
    """Usually the trainer's step."""
    epoch: int = Field(default=0, ge=0, le=2**31 - 1)
    """Rises when a trainer starts or a version is rolled back. Earlier epochs are then fenced."""
    source: SyncSource
    """Where the weights are."""
    model_name: str | None = Field(default=None, min_length=1, max_length=256)
    """One more name for the fleet's policy, as trainers give each adapter. It lasts for 64 versions."""
    in_flight_policy: InFlightPolicy | None = None
    """What the swap does to running requests. The default is the fleet's."""
    max_paused: CountOrPercent | None = None
    """The most replicas that swap at once. The default is the fleet's."""
    timeout_seconds: TimeoutSeconds | None = None
    """The time to be proven, and for each replica then to stage and to swap. The default is the fleet's."""
    ttl_seconds_after_finished: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """Deletes this object so long after it has finished, or once 200 more of the fleet's syncs with this
    field have. Without it the object stays."""


class WeightSyncStatus(Status):
    phase: SyncPhase | None = None
    """A summary of the conditions."""
    digest: str | None = None
    """Names the contents of the weights."""
    replicas: int | None = None
    """Replicas in rotation."""
    updated_replicas: int | None = None
    """Replicas that serve this version."""
    bytes: int | None = None
    """Bytes that all replicas together read from the store."""
    peer_bytes: int | None = None
    """Bytes that all replicas together copied from each other."""
    apply_method: ApplyMethod | None = None
    """How the weights reached the engines' parameters. It is Reload if any replica ran vLLM's reload."""
    step_seconds: dict[str, float] | None = None
    """The time of each step, on the replica where it took longest."""
    longest_pause_seconds: float | None = None
    """The longest time that an engine gave no tokens."""
    completion_time: datetime | None = None
    """When the sync finished, in any way."""


class WeightSync(Resource):
    """Asks a fleet to serve one version of its weights."""

    metadata: Metadata
    spec: WeightSyncSpec
    status: WeightSyncStatus = WeightSyncStatus()

    @property
    def version(self) -> WeightVersion:
        return WeightVersion(self.spec.epoch, self.spec.version)

    @property
    def finished(self) -> bool:
        return self.status.completion_time is not None or self.status.holds("Finished")

    @property
    def message(self) -> str:
        """What the sync waits for, or why it ended."""
        condition = self.status.condition("Finished")
        return condition.message if condition else "The operator has not seen this sync."
