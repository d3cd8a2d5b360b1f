"""A `FleetApi` whose resources are objects in memory. It plays the API server, and not the operator."""

import asyncio
import itertools
import threading
from contextlib import aclosing

from rollout_fleet import FleetError, WeightVersion
from rollout_fleet.api import names
from rollout_fleet.api.rollout_replica import RolloutReplica, RolloutReplicaSpec
from rollout_fleet.api.weight_sync import WeightSync
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import SyncDeleted
from rollout_fleet.protocol.target_history import TargetHistory
from rollout_fleet.runtime import clock

_uids = itertools.count(1)


class MemoryFleetApi(FleetApi):
    """Keeps one fleet and its syncs. Clients on any thread's event loop may share it.

    Whoever plays the operator overrides `on_spec_changed` and `on_sync_created`, and answers through
    `write_status`, `write_sync_status` and `targets`.
    """

    name, namespace = "policy", "default"

    def __init__(self, spec, token="", api_key="", latency=0):
        self.fleet = RolloutReplica(metadata=self._metadata(self.name), spec=spec)
        self.weight_syncs = {}
        self.targets = TargetHistory()
        self._token, self._api_key = token, api_key
        self._latency = latency
        self._lock = threading.RLock()
        self._watchers = {}
        """The event that wakes each watch, and the loop that the watch runs on."""

    def on_spec_changed(self):
        pass

    def on_sync_created(self, sync):
        pass

    async def find(self):
        await asyncio.sleep(self._latency)
        return self.fleet

    async def watch(self):
        seen = None
        async with aclosing(self.changes()) as changes:
            async for _ in changes:
                if (fleet := self.fleet) is None:
                    return
                if fleet is not seen:
                    yield (seen := fleet)

    async def list_fleets(self):
        return [self.fleet] if self.fleet else []

    async def patch_spec(self, **fields):
        await self.read()
        with self._lock:
            spec = RolloutReplicaSpec.model_validate(_merged(self.fleet.spec.to_manifest(), fields))
            if spec != self.fleet.spec:
                self._write_fleet({"generation": self.fleet.metadata.generation + 1}, spec=spec)
                self.on_spec_changed()
            return self.fleet

    async def annotate(self, annotations, *, if_still=None):
        await self.read()
        with self._lock:
            metadata = self.fleet.metadata
            if if_still and if_still.metadata.resource_version != metadata.resource_version:
                return False
            self._write_fleet({"annotations": _merged(metadata.annotations, annotations)})
            return True

    async def post_sync(self, fleet, spec):
        name = self._create_sync(spec)
        await asyncio.sleep(self._latency)
        return name

    async def finished_sync(self, name):
        async with aclosing(self.changes()) as changes:
            async for _ in changes:
                if (sync := self.weight_syncs.get(name)) is None:
                    raise SyncDeleted(f"WeightSync {name} was deleted before it finished.")
                if sync.finished:
                    return sync
        raise AssertionError("The changes never end.")

    async def syncs(self):
        return sorted(self.weight_syncs.values(), key=lambda sync: sync.version)

    async def read_targets(self):
        return self.targets

    async def token(self):
        return self._reveal(self._token)

    async def api_key(self):
        return self._reveal(self._api_key)

    async def close(self):
        pass

    async def changes(self):
        """Yields at once, and then whenever any resource has changed."""
        changed = asyncio.Event()
        with self._lock:
            self._watchers[changed] = asyncio.get_running_loop()
        try:
            while True:
                yield
                await changed.wait()
                changed.clear()
        finally:
            with self._lock:
                del self._watchers[changed]

    def write_status(self, **fields):
        with self._lock:
            if self.fleet:
                self._write_fleet({}, status=self.fleet.status.model_copy(update=fields))

    def write_sync_status(self, name, status):
        with self._lock:
            if name in self.weight_syncs:
                self.weight_syncs[name] = self.weight_syncs[name].model_copy(update={"status": status})
                self._notify()

    def delete_sync(self, name):
        with self._lock:
            del self.weight_syncs[name]
            self._notify()

    def delete_fleet(self):
        with self._lock:
            self.fleet, self.weight_syncs = None, {}
            self._notify()

    def _reveal(self, key):
        if self.fleet is None:
            raise FleetError(f"Fleet {self.name} does not exist, so it has no keys.")
        return key

    def _create_sync(self, spec):
        name = names.weight_sync(self.name, WeightVersion(spec.epoch, spec.version))
        with self._lock:
            if existing := self.weight_syncs.get(name):
                if existing.spec.source == spec.source and not existing.finished:
                    return name
                spare_names = (f"{name}-{number}" for number in itertools.count(2))
                name = next(each for each in spare_names if each not in self.weight_syncs)
            self.weight_syncs[name] = WeightSync(metadata=self._metadata(name), spec=spec)
            self.on_sync_created(self.weight_syncs[name])
        return name

    def _metadata(self, name):
        identity = {"name": name, "namespace": self.namespace, "uid": f"uid-{next(_uids)}"}
        return identity | {"generation": 1, "creationTimestamp": clock.now()}

    def _write_fleet(self, metadata, **fields):
        metadata["resource_version"] = str(int(self.fleet.metadata.resource_version) + 1)
        fields["metadata"] = self.fleet.metadata.model_copy(update=metadata)
        self.fleet = self.fleet.model_copy(update=fields)
        self._notify()

    def _notify(self):
        for changed, loop in self._watchers.items():
            loop.call_soon_threadsafe(changed.set)


def _merged(fields, patch):
    """Applies the top level of a JSON merge patch, in which None removes a field."""
    return {name: value for name, value in {**fields, **patch}.items() if value is not None}
