"""A fleet's resources in Kubernetes, as the client reads and writes them."""

import asyncio
import base64
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager

from rollout_fleet.api import names
from rollout_fleet.api.meta import COMPONENT_LABEL, EPOCH_ANNOTATION, FLEET_LABEL, GATEWAY, Manifest
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync, WeightSyncSpec
from rollout_fleet.client.errors import FleetError, Unavailable
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.kube.tunnel import Socket, Tunnel
from rollout_fleet.protocol.ledger import Ledger

_OUTAGE_SECONDS = 120
"""How long a new sync waits for an API server that is down."""


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except KubeError as error:
        raise (Unavailable if error.is_transient else FleetError)(str(error)) from error


class FleetResources:
    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube = kube
        self.namespace = namespace
        self.name = name
        self._tunnel: Tunnel | None = None

    @classmethod
    async def open(cls, name: str, namespace: str | None, context: str | None) -> "FleetResources":
        with _translated():
            kube = await Kube.connect(context)
        return cls(kube, namespace or kube.default_namespace, name)

    async def close(self) -> None:
        if self._tunnel:
            await self._tunnel.close()
        await self._kube.close()

    async def read(self) -> RolloutReplica:
        return RolloutReplica.model_validate(await self._get(kinds.ROLLOUT_REPLICA, self.name))

    async def create_if_absent(self, manifest: Manifest) -> None:
        manifest = manifest | {"metadata": {**manifest["metadata"], "namespace": self.namespace}}
        with _translated():
            await self._create(kinds.ROLLOUT_REPLICA, manifest)

    async def patch_spec(self, **fields: object) -> RolloutReplica:
        with _translated():
            patched = await self._kube.patch(
                kinds.ROLLOUT_REPLICA, self.namespace, self.name, {"spec": fields}
            )
        return RolloutReplica.model_validate(patched)

    async def annotate(self, name: str, value: str | None) -> None:
        with _translated():
            patch = {"metadata": {"annotations": {name: value}}}
            await self._kube.patch(kinds.ROLLOUT_REPLICA, self.namespace, self.name, patch)

    async def until(self, done: Callable[[RolloutReplica], bool], timeout: float | None) -> RolloutReplica:
        """Waits for a status that describes the present spec and satisfies `done`."""
        changes, why = (
            self._kube.follow(kinds.ROLLOUT_REPLICA, self.namespace, self.name),
            "Is the operator running?",
        )
        try:
            with _translated():
                async with asyncio.timeout(timeout), aclosing(changes):
                    async for manifest in changes:
                        fleet = RolloutReplica.model_validate(manifest)
                        if fleet.status.observed_generation == fleet.metadata.generation and done(fleet):
                            return fleet
                        if ready := fleet.status.condition("Ready"):
                            why = f"It is {fleet.status.state}. {ready.message}"
        except TimeoutError:
            raise TimeoutError(f"Fleet {self.name} was not done after {timeout:g} s. {why}") from None
        raise FleetError(f"Fleet {self.name} was deleted.")

    async def claim_epoch(self, reserve: Callable[[int], Awaitable[int]] | None = None) -> int:
        """Takes the next epoch by compare-and-swap. `reserve` may move on to a later one that is free."""
        epoch = 0
        while True:
            fleet = await self.read()
            if epoch <= fleet.epoch:
                epoch = await reserve(fleet.epoch + 1) if reserve else fleet.epoch + 1
            claim = {
                "resourceVersion": fleet.metadata.resource_version,
                "annotations": {EPOCH_ANNOTATION: str(epoch)},
            }
            with _translated():
                try:
                    await self._kube.patch(
                        kinds.ROLLOUT_REPLICA, self.namespace, self.name, {"metadata": claim}
                    )
                    return epoch
                except KubeError as error:
                    if error.status != 409:
                        raise

    async def post_sync(self, fleet: RolloutReplica, spec: WeightSyncSpec) -> str:
        """Returns the sync's name. Posting the same one again joins it, unless it has failed."""
        name = names.weight_sync(self.name, WeightVersion(spec.epoch, spec.version))
        owner = kinds.ROLLOUT_REPLICA.type_meta() | {"name": self.name, "uid": fleet.metadata.uid}
        metadata = {"labels": {FLEET_LABEL: self.name}, "ownerReferences": [owner]}
        body = {"spec": spec.to_manifest()}
        with _translated():
            if await self._create(
                kinds.WEIGHT_SYNC, body | {"metadata": metadata | {"name": name}}, patient=True
            ):
                return name
            taken = WeightSync.model_validate(await self._get(kinds.WEIGHT_SYNC, name))
            if taken.spec.source == spec.source and taken.status.phase is not SyncPhase.FAILED:
                return name
            retry = body | {"metadata": metadata | {"generateName": f"{name}-"}}
            return str(
                (await self._kube.create(kinds.WEIGHT_SYNC, self.namespace, retry))["metadata"]["name"]
            )

    async def finished_sync(self, name: str) -> WeightSync:
        with _translated():
            async with aclosing(self._kube.follow(kinds.WEIGHT_SYNC, self.namespace, name)) as changes:
                async for manifest in changes:
                    if (sync := WeightSync.model_validate(manifest)).finished:
                        return sync
        raise FleetError(f"WeightSync {name} was deleted before it finished.")

    async def syncs(self) -> list[WeightSync]:
        """Oldest version first."""
        with _translated():
            items = map(WeightSync.model_validate, await self._kube.list(kinds.WEIGHT_SYNC, self.namespace))
        own = (sync for sync in items if sync.spec.rollout_replica_ref.name == self.name)
        return sorted(own, key=lambda sync: sync.version)

    async def ledger(self) -> Ledger:
        try:
            config_map = await self._get(kinds.CONFIG_MAP, names.ledger_config_map(self.name))
        except FleetError as error:
            advice = "A trainer's role needs the fleet listed in the chart's trainer.fleets."
            raise type(error)(f"Cannot read the fleet's targets: {error}. {advice}") from error
        return Ledger.from_config_map(config_map)

    async def token(self) -> str:
        try:
            secret = await self._get(kinds.SECRET, names.token_secret(self.name))
        except FleetError as error:
            advice = "Pass token=, set ROLLOUT_FLEET_TOKEN, or list the fleet in the chart's trainer.fleets."
            raise type(error)(f"Cannot read the fleet's token: {error}. {advice}") from error
        return base64.b64decode(secret["data"][names.TOKEN_KEY]).decode().strip()

    async def forward_gateway(self) -> str:
        """Returns a URL on loopback that reaches the gateway, for a client outside the cluster."""
        with _translated():
            self._tunnel = await Tunnel(self._open_gateway_socket).start()
        return f"http://127.0.0.1:{self._tunnel.port}"

    async def _open_gateway_socket(self) -> Socket:
        labels = f"{FLEET_LABEL}={self.name},{COMPONENT_LABEL}={GATEWAY}"
        pods = await self._kube.list(kinds.POD, self.namespace, labels=labels, fields="status.phase=Running")
        staying = [pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        if not staying:
            raise KubeError(503, f"Fleet {self.name} has no running gateway.")
        return await self._kube.forward_port(self.namespace, random.choice(staying), names.GATEWAY_PORT)

    async def _get(self, kind: kinds.Kind, name: str) -> Manifest:
        with _translated():
            found = await self._kube.get(kind, self.namespace, name)
        if found is None:
            raise FleetError(f"There is no {kind.name} named {name} in namespace {self.namespace}.")
        return found

    async def _create(self, kind: kinds.Kind, manifest: Manifest, *, patient: bool = False) -> bool:
        """Returns False if the name is taken."""
        give_up = asyncio.get_running_loop().time() + (_OUTAGE_SECONDS if patient else 0)
        while True:
            try:
                await self._kube.create(kind, self.namespace, manifest)
                return True
            except KubeError as error:
                if error.status == 409:
                    return False
                if not error.is_transient or asyncio.get_running_loop().time() >= give_up:
                    raise
            await asyncio.sleep(1)
