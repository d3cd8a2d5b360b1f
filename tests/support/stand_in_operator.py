"""Takes the place of Kubernetes and the operator, so that a real client can run on a rig's replicas.

The real reconciler would overwrite whatever a test tells an agent by hand. This stand-in speaks to the agents
only when the client has asked for something. It passes the same `FleetApi` contract as Kubernetes with the
real operator, but it has no canary: all replicas swap at once.
"""

import asyncio

from msgspec.structs import replace

from rollout_fleet.api.meta import Condition
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.api.weight_sync import SyncPhase, WeightSyncStatus
from rollout_fleet.protocol.replica import BASE_UPDATE, WeightUpdate
from rollout_fleet.runtime import clock
from tests.support.memory_fleet_api import MemoryFleetApi


class StandInOperator(MemoryFleetApi):
    """Carries out syncs and changes of state on `replicas`. With no replicas, each succeeds at once.

    It works on the event loop that has entered it as a context manager, or else on its client's loop.
    """

    def __init__(self, store_uri, replicas, token="", api_key="", latency=0):
        super().__init__({"model": "m", "weightStore": {"uri": store_uri}}, token, api_key, latency)
        self.replicas = replicas
        self._loop = None
        self._tasks = set()
        self._one_sync_at_a_time = asyncio.Lock()
        self.write_status(
            observed_generation=1,
            state="Serving",
            ready_replicas=1,
            conditions=[_condition("Ready", "Ready")],
        )

    async def __aenter__(self):
        self._loop = asyncio.get_running_loop()
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def on_spec_changed(self):
        self._start(self._follow_spec, self.fleet)

    def on_sync_created(self, sync):
        self._start(self._finish_sync, sync)

    def _start(self, work, resource):
        def start():
            self._tasks.add(task := asyncio.create_task(work(resource)))
            task.add_done_callback(self._tasks.discard)

        (self._loop or asyncio.get_running_loop()).call_soon_threadsafe(start)

    async def _follow_spec(self, fleet):
        spec = fleet.spec
        for replica in self.replicas:
            await replica.direct(
                state=spec.state,
                pause_policy=spec.pause_policy,
                asleep=spec.asleep,
                sleep_level=spec.sleep_level,
            )
            await replica.until(lambda status: status.state is spec.state and not status.swapping)
        state = "WeightsAwake" if spec.state is FleetState.ASLEEP and spec.weights_awake else spec.state
        self.write_status(observed_generation=fleet.metadata.generation, state=state)

    async def _finish_sync(self, sync):
        async with self._one_sync_at_a_time:
            try:
                status = self._judge(sync) or await self._roll_out(sync)
            except Exception as error:  # the client would otherwise wait for ever
                status = _failed("RigFailed", repr(error))
        self.write_sync_status(sync.metadata.name, status)

    def _judge(self, sync):
        """Returns the status of a sync that ends without a swap, or None if the replicas are to load it."""
        target = self.targets.target
        if sync.version == target.version:
            source = sync.spec.source
            is_same = source.digest == target.digest if source.digest else source.uri == target.uri
            if not is_same:
                return _failed("Conflict", f"The fleet already has version {target.version}.")
            return _complete()
        if sync.spec.epoch < self.fleet.epoch:
            return _failed("Fenced", f"Epoch {self.fleet.epoch} has been claimed.")
        if sync.version < target.version:
            return _failed("Stale", f"The fleet is already at version {target.version}.")
        return None

    async def _roll_out(self, sync):
        update = self._update_for(sync)
        for status in await asyncio.gather(*(replica.swap(update) for replica in self.replicas)):
            if failure := status.failures.get(update.id):
                return _failed(failure.reason, failure.message)
        self.targets = self.targets.advance(update, clock.time())
        self.write_status(target=update.version, current=update.version)
        return _complete()

    def _update_for(self, sync):
        name, source = sync.metadata.name, sync.spec.source
        policy = sync.spec.in_flight_policy or self.fleet.spec.sync_defaults.in_flight_policy
        digest = BASE_UPDATE.digest if source.base_model else source.digest
        update = WeightUpdate(name, sync.version, source.uri, digest, policy)
        if source.transfer:
            return replace(update, uri=f"transfer:///{source.transfer.group}", digest=f"transfer-{name}")
        return update


def _condition(kind, reason, message=""):
    return Condition(
        type=kind, status="True", reason=reason, message=message, last_transition_time=clock.now()
    )


def _complete():
    return WeightSyncStatus(phase=SyncPhase.COMPLETE, conditions=[_condition("Finished", "Served")])


def _failed(reason, message):
    conditions = [_condition(kind, reason, message) for kind in ("Finished", "Failed")]
    return WeightSyncStatus(phase=SyncPhase.FAILED, conditions=conditions)
