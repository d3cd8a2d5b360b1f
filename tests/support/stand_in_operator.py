"""Takes the place of Kubernetes and the operator for a client, so that a real run can work on a rig."""

import asyncio

from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import InFlightPolicy, WeightSync
from rollout_fleet.protocol.replica import WeightUpdate

_TIME = "2026-01-01T00:00:00Z"
_METADATA = {"name": "policy", "creationTimestamp": _TIME}


class StandInOperator:
    name = "policy"

    def __init__(self, store_uri, replicas, api_seconds=0):
        self._fleet = RolloutReplica(
            metadata=_METADATA, spec={"model": "m", "weightStore": {"uri": store_uri}}
        )
        self._replicas = replicas
        self._api_seconds = api_seconds
        self._syncs = {}
        self._one_at_a_time = asyncio.Lock()

    async def read(self):
        return await asyncio.sleep(self._api_seconds, self._fleet)

    find = read

    async def changes(self):
        yield self._fleet
        await asyncio.Event().wait()

    async def neighbours(self):
        return [self._fleet]

    async def until(self, *_):
        return self._fleet

    async def claim_epoch(self, reserve):
        return await reserve(1)

    async def post_sync(self, _, spec):
        name = f"policy-{spec.epoch}-{spec.version}"
        name += "-again" * (name in self._syncs and bool(spec.source.transfer))
        self._syncs[name] = asyncio.create_task(self._roll_out(name, spec))
        return await asyncio.sleep(self._api_seconds, name)

    async def finished_sync(self, name):
        return await self._syncs[name]

    async def _roll_out(self, name, spec):
        version, policy = (
            WeightVersion(spec.epoch, spec.version),
            spec.in_flight_policy or InFlightPolicy.RECOMPUTE,
        )
        update = WeightUpdate(name, version, spec.source.uri, spec.source.digest, policy)
        if transfer := spec.source.transfer:
            update = replace(update, uri=f"transfer:///{transfer.group}", digest=f"transfer-{name}")
        async with self._one_at_a_time:
            agent_statuses = await asyncio.gather(*(replica.swap(update) for replica in self._replicas))
        status = {"phase": "Complete"}
        for failure in (
            agent_status.failures[name] for agent_status in agent_statuses if name in agent_status.failures
        ):
            cause = {"reason": failure.reason, "message": failure.message, "lastTransitionTime": _TIME}
            status = {"phase": "Failed", "conditions": [{"type": "Failed", "status": "True", **cause}]}
        return WeightSync(metadata=_METADATA, spec=spec, status=status)
