"""A queue's values in real TransferQueue, over SimpleStorage and over Yuanrong."""

from importlib.util import find_spec

import pytest
import ray
import torch

from rollout_fleet import QueueError, RowsLost, TrajectoryQueue
from rollout_fleet.integrations.ray import shared_queue
from rollout_fleet.integrations.transferqueue import PARTITION, TransferQueueStore
from tests.pipeline.services import running_transferqueue, running_yuanrong
from tests.support.waiting import eventually


@pytest.fixture
def queue(tq, tmp_path):
    queue = TrajectoryQueue(tmp_path / "queue", free_after="train", payloads=TransferQueueStore(timeout=240))
    yield queue
    queue.close(delete=True)


def keys_in(tq):
    return set(tq.kv_list(PARTITION).get(PARTITION, ()))


class AnyBackend:
    def test_values_pass_through_it_and_leave_with_their_rows(self, tq, tmp_path):
        queue = shared_queue("stored", tmp_path, free_after="train", payloads=TransferQueueStore(timeout=240))
        rows = 12_000  # over Yuanrong's limit on keys in a call, and over ours on bytes
        dense, texts = torch.randn(rows, 800), [str(row) for row in range(rows)]
        queue.put({"dense": dense, "text": texts})
        queue.partition("other").put({"empty": torch.ones(1, 0)})
        queue.partition("other").put({"x": [{"kept": True}]})
        assert 1 < len(keys_in(tq)) < 100 and not list((tmp_path / "payloads").iterdir())

        with queue.get("reward", "text", 7) as batch:
            batch.write({"ragged": [torch.ones(row, dtype=torch.bfloat16) for row in range(7)]})
        assert [len(each) for each in queue.get("log", "ragged", 7)["ragged"]] == list(range(7))
        with queue.get("train", ["dense", "text"], rows) as batch:
            assert torch.equal(batch["dense"], dense) and batch["text"] == texts
        eventually(lambda: len(keys_in(tq)) == 1)

        with pytest.raises(ValueError, match="payloads=TransferQueueStore"):
            shared_queue("stored")
        queue.close(delete=True)
        assert keys_in(tq) == set()

    @pytest.mark.parametrize("place", ["controller", "storage"])
    def test_rows_that_it_loses_are_named_and_the_rest_go_on(self, tq, queue, place):
        queue.put({"x": ["a", "b"]}, ids=["a", "b"])
        doomed, client = list(keys_in(tq)), tq.get_client()
        queue.put({"x": ["c"]}, ids=["c"])
        if place == "controller":
            tq.kv_clear(doomed, PARTITION)
        else:
            client._run_coroutine(
                client.storage_manager.clear_data(client.kv_retrieve_meta(doomed, PARTITION))
            )

        with pytest.raises(RowsLost, match=r"TransferQueue has lost .*: 'a', 'b'\.") as error:
            queue.get("train", "x", 3)
        assert (error.value.ids, queue.get("train", "x", 1, timeout=0)["x"]) == (["a", "b"], ["c"])

    def test_the_keys_of_a_write_that_broke_off_are_cleared(self, tq):
        tq.get_client().kv_retrieve_meta(["half"], PARTITION, create=True)
        assert keys_in(tq) == {"half"}

        TransferQueueStore(timeout=240).delete(["half", "never written"])
        assert keys_in(tq) == set()


@pytest.mark.skipif(
    not find_spec("yr"), reason="NOT RUN: Yuanrong is installed only for Python 3.11 on x86-64"
)
class TestYuanrong(AnyBackend):
    @pytest.fixture(scope="class")
    @classmethod
    def tq(cls, ray_address, tmp_path_factory):
        with (
            running_yuanrong(tmp_path_factory.mktemp("yuanrong")) as port,
            running_transferqueue("Yuanrong", auto_init=False, worker_port=port) as tq,
        ):
            yield tq


class TestSimpleStorage(AnyBackend):
    @pytest.fixture(scope="class")
    @classmethod
    def tq(cls, ray_address):
        with running_transferqueue() as tq:
            yield tq

    def test_a_killed_storage_unit_loses_its_own_rows_only(self, tq, tmp_path):
        """The last test, since the unit does not come back."""
        with TrajectoryQueue(tmp_path, payloads=TransferQueueStore(timeout=240)) as queue:
            for row in range(6):
                queue.put({"x": [row]}, ids=[row])
        with TrajectoryQueue(tmp_path, payloads=TransferQueueStore(timeout=1e-6)) as queue:
            with pytest.raises(QueueError, match="did not answer"):
                queue.get("train", "x", 6)
            assert queue.stats().lost == 0

        ray.kill(ray.get_actor("TransferQueueStorageUnit#0"))
        eventually(lambda: "TransferQueueStorageUnit#0" not in ray.util.list_named_actors())
        with TrajectoryQueue(tmp_path, payloads=TransferQueueStore(timeout=240)) as queue:
            with pytest.raises(RowsLost) as error:
                queue.get("train", "x", 6)
            rest = queue.get("train", "x", 6, min_size=1, timeout=0)["x"]
        assert error.value.ids and rest and sorted(error.value.ids + rest) == list(range(6))
