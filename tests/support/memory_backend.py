"""A FleetStore and a PodProvider with no Kubernetes, on which the real reconciler runs a rig's agents."""

import asyncio
import itertools
from contextlib import aclosing, asynccontextmanager

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.controller.backend import Backend, Credentials, Provisioning
from rollout_fleet.controller.plan.views import FleetPods, PodView, Resources
from rollout_fleet.controller.specs.spec_hash import spec_hash
from rollout_fleet.controller.workers import Workers
from rollout_fleet.protocol.target_history import TargetHistory
from tests.support.memory_fleet_api import MemoryFleetApi
from tests.support.rig import API_KEY, TOKEN

_uids = itertools.count()


class MemoryApiServer(MemoryFleetApi):
    """The client's in-memory API, with what only an operator needs of an API server."""

    def __init__(self, **spec):
        super().__init__({"model": "m", **spec}, TOKEN, API_KEY)
        self.events = []
        """The name of a resource and an Event, for each that was recorded."""

    def on_sync_created(self, sync):
        self._notify()

    def create_fleet_again(self):
        spec = self.fleet.spec
        self.delete_fleet()
        self.fleet = RolloutReplica(metadata=self._metadata(self.name), spec=spec)
        self.targets = TargetHistory()
        self._notify()


class MemoryStore:
    def __init__(self, api):
        self._api = api

    def observe(self):
        return Resources(self._api.fleet, list(self._api.weight_syncs.values()))

    async def credentials(self, fleet):
        return Credentials(await self._api.token(), await self._api.api_key())

    async def read_targets(self, fleet):
        return self._api.targets

    async def save_targets(self, fleet, targets):
        self._api.targets = targets

    async def end_timed_pause(self, fleet, state):
        if self._api.fleet.metadata == fleet.metadata:
            await self._api.patch_spec(state=state, pausedUntil=None)

    async def write_fleet_status(self, fleet, status):
        if exists := _is_same(self._api.fleet, fleet):
            self._api.write_status(**dict(status))
        return exists

    async def write_sync_status(self, sync, status):
        if exists := _is_same(self._api.weight_syncs.get(sync.metadata.name), sync):
            self._api.write_sync_status(sync.metadata.name, status)
        return exists

    async def delete_sync(self, sync):
        if _is_same(self._api.weight_syncs.get(sync.metadata.name), sync):
            self._api.delete_sync(sync.metadata.name)

    async def record_event(self, about, event):
        self._api.events.append((about.metadata.name, event))


class RigPodProvider:
    """Each pod is one of the rig's replicas. The test runs the gateway, if it needs one."""

    def __init__(self, rig):
        self.on_change = lambda: None
        self.replicas = {}
        """The rig's replica in each pod, by the pod's name."""
        self._rig = rig
        self._pods = {}

    def pods(self, fleet):
        gateway = PodView("gateway", "gateway", ready=True)
        return FleetPods([(pod,) for pod in self._pods.values()], [gateway], "http://127.0.0.1")

    def spec_hash(self, fleet, credentials):
        return spec_hash(fleet, credentials.token)

    async def ensure(self, desired):
        names = [f"{desired.fleet.metadata.name}-{index}" for index in range(desired.replicas)]
        for name in self._pods.keys() - names:
            await self._stop(name)
        for name in names:
            if name not in self._pods:
                await self._start(name, desired)
        return Provisioning(can_replace=True)

    async def replace(self, fleet, pod):
        if self._pods.get(pod.name) == pod:
            await self._stop(pod.name)

    async def _start(self, name, desired):
        replica = self.replicas[name] = await self._rig.add_replica(serve=False)
        self._pods[name] = PodView(
            name,
            f"pod-{next(_uids)}",
            replica.server.url,
            spec_hash=self.spec_hash(desired.fleet, desired.credentials),
            model_commit=desired.model_commit,
        )
        self.on_change()

    async def _stop(self, name):
        del self._pods[name]
        replica = self.replicas.pop(name)
        self._rig.replicas.remove(replica)
        await replica.server.stop()
        self.on_change()


@asynccontextmanager
async def running_operator(api, provider, session):
    """Runs the real worker of the API's fleet while the block runs."""

    def wake():
        workers.wake((api.namespace, api.name), lambda: Backend(MemoryStore(api), provider))

    async def wake_at_each_change():
        async with aclosing(api.changes()) as changes:
            async for _ in changes:
                wake()

    async with aclosing(Workers(session)) as workers:
        provider.on_change = wake
        watch = asyncio.create_task(wake_at_each_change())
        try:
            yield
        finally:
            watch.cancel()
            await asyncio.wait([watch])


def _is_same(found, resource):
    return found is not None and found.metadata.uid == resource.metadata.uid
