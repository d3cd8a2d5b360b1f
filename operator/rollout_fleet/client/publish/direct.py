"""`DirectTransfer`: lets a trainer that sends weights over NCCL or CUDA IPC treat the fleet as one engine."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from rollout_fleet.api.rollout_replica import WEIGHTS
from rollout_fleet.api.weight_sync import SyncPhase, SyncSource, TransferSource, WeightSyncStatus
from rollout_fleet.client.connection.gateway import GatewayClient, GatewayRefusal
from rollout_fleet.client.errors import FleetError, SyncFailed
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.publish.options import SyncOptions
from rollout_fleet.client.publish.pipeline import PublishPipeline
from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.protocol import direct
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.tensors.ipc_handles import to_json

T = TypeVar("T")


class DirectTransfer:
    """Sends weights straight to the engines, with the blocking calls of vLLM's `VLLMWeightSyncClient`.

    `Run.direct_transfer` makes it.
    """

    def __init__(self, gateway: GatewayClient, pipeline: PublishPipeline, options: SyncOptions) -> None:
        self._gateway = gateway
        self._pipeline = pipeline
        self._options = options
        self._loop = pipeline.loop
        self._group: direct.TransferGroup | None = None
        self._open: tuple[direct.Call, AsyncPublication] | None = None
        """The next call of the transfer that is under way, and the version that it carries."""

    def get_world_size(self) -> int:
        """Returns the number of ranks of all engines that have started, without the trainer's own."""
        answer = wait_on(self._loop, self._gateway.call("GET", direct.SIZE_PATH))
        return msgspec.json.decode(answer, type=direct.Size).ranks

    def init_weight_transfer_engine(self, init_info: Mapping[str, Any]) -> None:
        """Has the engines join the trainer. Call it again when replicas have come or gone.

        The `rank_offset` in `init_info` is that of the fleet's first rank.
        """
        self._group = self._open = None
        join = direct.Join(to_json(init_info))
        # A fenced trainer must not take the replicas from the one that has replaced it.
        wait_on(self._loop, self._pipeline.confirm_not_fenced())
        self._group = wait_on(self._loop, self._post(direct.JOIN_PATH, join, direct.TransferGroup))

    def start_weight_update(self, version: int | None = None) -> None:
        """Returns once every replica has paused. The default is the version after the run's last."""
        if self._group is None:
            raise ValueError("Call init_weight_transfer_engine() first.")
        self._open = None
        self._open = wait_on(self._loop, self._start(self._group, version))

    def update_weights(self, update_info: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Returns once every rank has received these tensors, which the trainer sends meanwhile."""
        encoded = msgspec.Raw(msgspec.json.encode(to_json(update_info)))
        call, publication = self._take_open()
        wait_on(
            self._loop, self._post(direct.UPDATE_PATH, replace(call, update_info=encoded), direct.Progress)
        )
        self._open = replace(call, number=call.number + 1), publication

    def finish_weight_update(
        self, weight_version: str | None = None, *, probe: Probe | None = None
    ) -> WeightSyncStatus:
        """Returns once the fleet serves the version."""
        if self._open:
            number = self._open[1].version.version
            if weight_version not in (None, str(number)):
                raise ValueError(
                    f"This transfer began as version {number}. Give start_weight_update() the version."
                )
        if probe and wait_on(self._loop, self._sleeping_memory()):
            raise ValueError("A probe cannot run while the cache sleeps. Finish this transfer without one.")
        call, publication = self._take_open()
        wait_on(self._loop, self._post(direct.FINISH_PATH, replace(call, probe=probe), direct.Progress))
        return wait_on(self._loop, publication.wait())

    def _take_open(self) -> tuple[direct.Call, AsyncPublication]:
        """Returns the open transfer and forgets it, so that no call can follow one that has failed."""
        taken, self._open = self._open, None
        if taken is None:
            raise ValueError("No transfer is under way. Call start_weight_update() first.")
        return taken

    async def _start(
        self, group: direct.TransferGroup, number: int | None
    ) -> tuple[direct.Call, AsyncPublication]:
        if WEIGHTS in await self._sleeping_memory():
            raise FleetError(
                'The fleet is asleep, so it can take no weights. Call wake(tags=["weights"]) first.'
            )
        source = SyncSource(transfer=TransferSource(group=group.name, replicas=group.replicas))
        publication = await self._pipeline.submit_transfer(self._options, number, source)
        publication._awaited = publication._is_transfer = True
        call = direct.Call(group, publication.version)
        while not (await self._post(direct.START_PATH, call, direct.Progress)).done:
            if publication._follow().done():
                phase = (await publication.wait()).phase or SyncPhase.FAILED
                raise SyncFailed(f"Version {publication.version} was {phase.lower()} before it was sent.")
        return call, publication

    async def _sleeping_memory(self) -> tuple[str, ...]:
        """Returns the tags of the engines' memory that sleeps, or raises if the run is fenced."""
        await self._pipeline.confirm_not_fenced()
        return (await self._pipeline.api.read()).spec.asleep

    async def _post(self, path: str, body: msgspec.Struct, kind: type[T]) -> T:
        try:
            answer = await self._gateway.call("POST", path, msgspec.json.encode(body))
        except GatewayRefusal as error:
            if error.status != direct.BROKEN_OFF:
                raise
            raise SyncFailed(f"The direct transfer failed. {error.args[1]}") from error
        return msgspec.json.decode(answer, type=kind)
