"""A fleet's resources in Kubernetes, as the client reads and writes them."""

import asyncio
import base64
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager

from rollout_fleet.api import names
from rollout_fleet.api.meta import (
    API_VERSION,
    COMPONENT_LABEL,
    EPOCH_ANNOTATION,
    FLEET_LABEL,
    GATEWAY,
    Manifest,
)
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import WeightSync, WeightSyncSpec
from rollout_fleet.client.errors import FleetError, SyncDeleted, Unavailable
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.kube.tunnel import Socket, Tunnel
from rollout_fleet.protocol.target_history import TargetHistory
from rollout_fleet.runtime import randomness

log = logging.getLogger("rollout_fleet")

_OUTAGE_SECONDS = 120
"""How long a new sync waits for an API server that is down."""
_HOW_TO_CREATE = (
    "Have the manifest applied with kubectl first. A trainer's role may create fleets, and nothing else, "
    "if the chart's trainer.createFleets is set."
)


@contextmanager
def _translated(if_forbidden: str = "") -> Iterator[None]:
    """Raises a failed call to Kubernetes as the client's own error, with advice if a right was lacking."""
    try:
        yield
    except KubeError as error:
        if if_forbidden and error.status == 403:
            raise FleetError(f"{str(error).rstrip('.')}. {if_forbidden}") from error
        raise (Unavailable if error.is_transient else FleetError)(str(error)) from error


def _title(manifest: Manifest) -> str:
    return f"{manifest['kind']} {manifest['metadata']['name']}"


class FleetResources:
    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube = kube
        self.namespace = namespace
        self.name = name
        self._tunnel: Tunnel | None = None
        self._how_to_list = (
            "A trainer's role has that right for the fleets in the chart's trainer.fleets. "
            "Add this one to any that are there: "
            f"`helm upgrade RELEASE CHART --reset-then-reuse-values --set 'trainer.fleets={{{name}}}'`."
        )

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
        return RolloutReplica.read(await self._get(kinds.ROLLOUT_REPLICA, self.name))

    async def find(self) -> RolloutReplica | None:
        """Like `read`, but returns None if there is no such fleet."""
        with _translated():
            found = await self._kube.get(kinds.ROLLOUT_REPLICA, self.namespace, self.name)
        return RolloutReplica.read(found) if found else None

    async def changes(self) -> AsyncGenerator[RolloutReplica]:
        """Yields the fleet as it is and after each change, through outages. Ends when it is deleted."""
        with _translated():
            async with aclosing(
                self._kube.follow(kinds.ROLLOUT_REPLICA, self.namespace, self.name)
            ) as changes:
                async for manifest in changes:
                    yield RolloutReplica.read(manifest)

    async def neighbours(self) -> list[RolloutReplica]:
        """Returns all fleets of the namespace."""
        with _translated():
            return [*map(RolloutReplica.read, await self._kube.list(kinds.ROLLOUT_REPLICA, self.namespace))]

    async def create_if_absent(self, fleet: Manifest, companions: Sequence[Manifest] = ()) -> None:
        """Creates the fleet, after the other objects of its file, unless the fleet exists already."""
        if await self.find():
            unapplied, reason = companions, f"fleet {self.name} exists"
        else:
            home, reason = fleet["metadata"].get("namespace"), "they exist"
            unapplied = [each for each in companions if not await self._create_as_written(each, home)]
            await self._create_as_written(fleet, home)
        if unapplied:
            log.warning(
                "These objects of the manifest were not applied, since %s: %s. Use kubectl to change them.",
                reason,
                ", ".join(map(_title, unapplied)),
            )

    async def _create_as_written(self, manifest: Manifest, home: str | None) -> bool:
        """Returns False if the name is taken.

        `home` is the namespace that the file gives the fleet. Objects in it move to the caller's, as it does.
        """
        written = manifest["metadata"].get("namespace")
        namespace = written if written and written != home else self.namespace
        metadata = {**manifest["metadata"], "namespace": namespace}
        with _translated(_HOW_TO_CREATE):
            try:
                kind = await self._kube.find_kind(manifest.get("apiVersion", API_VERSION), manifest["kind"])
                await self._kube.create(kind, namespace, manifest | {"metadata": metadata})
            except KubeError as error:
                if error.status == 409:
                    return False
                raise KubeError(error.status, f"Cannot create {_title(manifest)}: {error}") from error
        return True

    async def patch_spec(self, **fields: object) -> RolloutReplica:
        with _translated(self._how_to_list):
            patched = await self._kube.patch(
                kinds.ROLLOUT_REPLICA, self.namespace, self.name, {"spec": fields}
            )
        return RolloutReplica.read(patched)

    async def annotate(self, name: str, value: str | None) -> None:
        with _translated(self._how_to_list):
            patch = {"metadata": {"annotations": {name: value}}}
            await self._kube.patch(kinds.ROLLOUT_REPLICA, self.namespace, self.name, patch)

    async def until(self, done: Callable[[RolloutReplica], bool], timeout: float | None) -> RolloutReplica:
        """Waits for a status that describes the present spec and satisfies `done`."""
        why = "Is the operator running?"
        try:
            async with asyncio.timeout(timeout), aclosing(self.changes()) as changes:
                async for fleet in changes:
                    if fleet.status.observed_generation == fleet.metadata.generation and done(fleet):
                        return fleet
                    if ready := fleet.status.condition("Ready"):
                        why = f"It is {fleet.status.state}. {ready.message}"
        except TimeoutError:
            raise TimeoutError(f"Fleet {self.name} was not done after {timeout:g} s. {why}") from None
        raise FleetError(f"Fleet {self.name} was deleted.")

    async def claim_epoch(
        self,
        reserve: Callable[[int], Awaitable[int]] | None = None,
        annotate: Callable[[RolloutReplica, int], Mapping[str, str | None]] = lambda fleet, epoch: {},
    ) -> int:
        """Takes the next epoch by compare-and-swap. `reserve` may move on to a later one that is free.

        `annotate` gives further annotations for the same write, and may raise to call the claim off.
        """
        epoch = 0
        while True:
            fleet = await self.read()
            if epoch <= fleet.epoch:
                epoch = await reserve(fleet.epoch + 1) if reserve else fleet.epoch + 1
            claim = {
                "resourceVersion": fleet.metadata.resource_version,
                "annotations": {EPOCH_ANNOTATION: str(epoch), **annotate(fleet, epoch)},
            }
            with _translated(self._how_to_list):
                try:
                    await self._kube.patch(
                        kinds.ROLLOUT_REPLICA, self.namespace, self.name, {"metadata": claim}
                    )
                    return epoch
                except KubeError as error:
                    if error.status != 409:
                        raise

    async def post_sync(self, fleet: RolloutReplica, spec: WeightSyncSpec) -> str:
        """Returns the sync's name. Posting the same one again joins it while it is open.

        A finished sync says what was true when it ended, so the operator is then asked anew.
        """
        name = names.weight_sync(self.name, WeightVersion(spec.epoch, spec.version))
        owner = kinds.ROLLOUT_REPLICA.type_meta() | {"name": self.name, "uid": fleet.metadata.uid}
        metadata = {"labels": {FLEET_LABEL: self.name}, "ownerReferences": [owner]}
        body = {"spec": spec.to_manifest()}
        with _translated(self._how_to_list):
            if await self._create(kinds.WEIGHT_SYNC, body | {"metadata": metadata | {"name": name}}):
                return name
            taken = WeightSync.read(await self._get(kinds.WEIGHT_SYNC, name))
            if taken.spec.source == spec.source and not taken.finished:
                return name
            retry = body | {"metadata": metadata | {"generateName": f"{name}-"}}
            return str(
                (await self._kube.create(kinds.WEIGHT_SYNC, self.namespace, retry))["metadata"]["name"]
            )

    async def finished_sync(self, name: str) -> WeightSync:
        with _translated():
            async with aclosing(self._kube.follow(kinds.WEIGHT_SYNC, self.namespace, name)) as changes:
                async for manifest in changes:
                    if (sync := WeightSync.read(manifest)).finished:
                        return sync
        raise SyncDeleted(f"WeightSync {name} was deleted before it finished.")

    async def syncs(self) -> list[WeightSync]:
        """Oldest version first."""
        with _translated():
            items = map(WeightSync.read, await self._kube.list(kinds.WEIGHT_SYNC, self.namespace))
        own = (sync for sync in items if sync.spec.rollout_replica_ref.name == self.name)
        return sorted(own, key=lambda sync: sync.version)

    async def ledger(self) -> TargetHistory:
        config_map = await self._get(kinds.CONFIG_MAP, names.ledger_config_map(self.name))
        return TargetHistory.from_config_map(config_map)

    async def token(self) -> str:
        return await self._read_key(names.token_secret(self.name), names.TOKEN_KEY)

    async def api_key(self) -> str:
        return await self._read_key(names.api_key_secret(self.name), names.API_KEY_KEY)

    async def _read_key(self, secret_name: str, field: str) -> str:
        secret = await self._get(kinds.SECRET, secret_name)
        return base64.b64decode(secret["data"][field]).decode().strip()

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
        return await self._kube.forward_port(
            self.namespace, randomness.source().choice(staying), names.GATEWAY_PORT
        )

    async def _get(self, kind: kinds.Kind, name: str) -> Manifest:
        with _translated(self._how_to_list if kind in (kinds.SECRET, kinds.CONFIG_MAP) else ""):
            found = await self._kube.get(kind, self.namespace, name)
        if found is None:
            raise FleetError(f"There is no {kind.name} named {name} in namespace {self.namespace}.")
        return found

    async def _create(self, kind: kinds.Kind, manifest: Manifest) -> bool:
        """Returns False if the name is taken."""
        give_up = asyncio.get_running_loop().time() + _OUTAGE_SECONDS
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
