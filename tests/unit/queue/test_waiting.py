"""Writers and readers never wait for each other for ever, and no reader ends while rows are owed to it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_fleet import Balanced, QueueError, TrajectoryQueue, WholeGroups
from tests.support.waiting import eventually
from tests.unit.queue.support import watch_waiters


def only_full_batches(rows, size):
    return rows[:size] if len(rows) >= size else None


def is_taken(queue, rows, **more):
    try:
        return bool(queue.put({"x": [0] * rows}, timeout=0, **more))
    except TimeoutError:
        return False


def ask_in_vain(queue, *arguments, **more):
    with pytest.raises(TimeoutError):
        queue.get(*arguments, timeout=0, **more)


@pytest.mark.parametrize(
    ("settings", "size", "sampler"),
    [
        ({"max_rows": 8}, 8, None),
        ({"max_rows": 8, "free_after": None}, 8, None),
        ({"max_bytes": 5}, 8, None),
        ({"max_rows": 8}, 4, Balanced(0, 2, by="x")),
        ({"max_rows": 8}, 8, only_full_batches),
        ({"max_rows": 10}, 2, WholeGroups()),
    ],
)
def test_a_limit_gives_way_until_the_last_task_has_its_batch(tmp_path, settings, size, sampler):
    with TrajectoryQueue(tmp_path, **{"free_after": "train"} | settings) as queue:
        assert [is_taken(queue, 6, groups=[name] * 6) for name in "ab"] == [True, False]
        ask_in_vain(queue, "train", "x", size, sampler=sampler)

        assert [is_taken(queue, 6, groups=[name] * 6) for name in "bc"] == [True, False]
        assert queue.get("train", "x", size, sampler=sampler, timeout=0)
        assert not is_taken(queue, 6)


def test_a_reader_that_begins_to_wait_frees_a_waiting_writer(tmp_path, monkeypatch):
    with TrajectoryQueue(tmp_path, max_rows=8, free_after="train") as queue, ThreadPoolExecutor() as threads:
        waiters = watch_waiters(queue, monkeypatch)
        threads.submit(lambda: [queue.put({"x": range(6)}, timeout=60) for _ in range(2)])
        eventually(lambda: waiters)

        assert len(queue.get("train", "x", 8, timeout=60)) == 8


def test_a_limit_gives_way_to_an_earlier_task_only_if_that_holds_up_the_last(tmp_path):
    with TrajectoryQueue(tmp_path, max_rows=6, free_after="train") as queue:
        assert is_taken(queue, 6)
        ask_in_vain(queue, "train", "y", 5)
        with queue.get("reward", "x", 4) as batch:
            batch.write({"y": range(4)})
        assert not is_taken(queue, 2)

        ask_in_vain(queue, "reward", "x", 4)
        assert [is_taken(queue, 2) for _ in range(2)] == [True, False]
        with queue.get("reward", "x", 4) as batch:
            batch.write({"y": range(4)})
        ask_in_vain(queue, "reward", "x", 4)
        assert not is_taken(queue, 2)


def test_a_limit_gives_way_to_a_reader_that_reads_ahead_but_not_to_its_rival(tmp_path):
    with TrajectoryQueue(tmp_path, max_rows=2, free_after="train") as queue:
        assert is_taken(queue, 2)
        held = queue.get("train", "x", 2)
        ask_in_vain(queue, "train", "x", 2, holding=[])
        assert not is_taken(queue, 2)

        ask_in_vain(queue, "train", "x", 2, holding=[held])
        assert [is_taken(queue, 2) for _ in range(2)] == [True, False]


def test_the_rest_of_groups_that_have_begun_takes_no_room(tmp_path):
    with TrajectoryQueue(tmp_path, max_rows=4) as queue:
        assert is_taken(queue, 3, groups=list("abc"), group_size=4)
        assert is_taken(queue, 4, groups=list("cccd"), group_size=4)
        assert is_taken(queue, 6, groups=list("aaabbb"))


async def test_calls_that_share_a_pools_thread_are_not_one_reader(queue):
    queue.put({"x": [0]})
    queue.finish()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    held = await asyncio.to_thread(queue.get, "train", "x", 1)

    with pytest.raises(TimeoutError, match="Batches that are out: 1"):
        await asyncio.to_thread(queue.get, "train", "x", 1, timeout=0)
    assert await asyncio.to_thread(queue.get, "train", "x", 1, holding=[held], timeout=0) is None


def test_a_reader_that_reads_ahead_outlasts_others_unless_they_wait_too(queue, tmp_path):
    queue.put({"x": [0, 1]})
    queue.finish()
    with TrajectoryQueue(tmp_path / "queue") as other:
        held = [each.get("train", "x", 1) for each in (queue, other)]
        ask_in_vain(queue, "train", "x", 1)
        assert [each.get("train", "x", 1, timeout=0) for each in (other, queue)] == [None, None]

        ask_in_vain(queue, "train", "x", 1, holding=[])
        held[1].release()
        assert queue.get("train", "x", 1, timeout=0)["x"] == [1]


def test_a_users_sampler_is_asked_for_a_short_last_batch_and_cannot_leave_rows_unseen(queue):
    queue.put({"x": range(5)})
    queue.finish()
    batches = iter(lambda: queue.get("train", "x", 3, sampler=only_full_batches, timeout=0), None)

    assert [batch.ack() or batch["x"] for batch in batches] == [[0, 1, 2], [3, 4]]
    with pytest.raises(QueueError, match="takes none of the 5 rows"):
        queue.get("picky", "x", 3, sampler=lambda *_: None, timeout=0)
