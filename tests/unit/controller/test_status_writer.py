"""How often the operator writes a sync's status."""

from datetime import UTC, datetime
from types import SimpleNamespace

from rollout_fleet.api.weight_sync import SyncPhase, WeightSync, WeightSyncStatus
from rollout_fleet.controller.kubernetes.status_writer import StatusWriter


async def test_the_progress_of_a_long_sync_is_written_ever_less_often():
    spec = {"rolloutReplicaRef": {"name": "policy"}, "version": 1, "source": {"uri": "file:///w/1"}}
    metadata = {"name": "slow", "uid": "slow", "creationTimestamp": datetime.fromtimestamp(1000, UTC)}
    sync, written = WeightSync(metadata=metadata, spec=spec), []

    async def apply(kind, namespace, manifest, subresource):
        nonlocal sync
        written.append(second)
        sync = WeightSync(metadata=metadata, spec=spec, status=manifest["status"])
        return sync

    writer = StatusWriter(SimpleNamespace(apply=apply))
    for second in range(1, 100):
        status = WeightSyncStatus(phase=SyncPhase.ROLLING_OUT, updated_replicas=second)
        await writer.write_sync(sync, status, 1000 + second)

    assert written == [1, 3, 6, 12, 24, 48, 78]
