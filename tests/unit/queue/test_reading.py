"""Reading a queue: its tasks and samplers, staleness, backpressure, and the end of a partition."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollout_fleet import Balanced, QueueError, RowsLost, TrajectoryQueue, WeightVersion, WholeGroups
from tests.support.waiting import eventually
from tests.unit.queue.support import watch_waiters


def numbered(queue, *ids, **more):
    return queue.put({"x": list(ids)}, ids=ids, **more)


def drain(queue, task="train", fields="x", size=100, **more):
    """The ids of what is ready now."""
    try:
        with queue.get(task, fields, size, min_size=1, timeout=0, **more) as batch:
            return batch.ids
    except TimeoutError:
        return []


def test_each_task_reads_every_row_once_when_its_fields_are_there(queue):
    ids = queue.put({"text": ["a", "bb", "ccc"]})
    with pytest.raises(TimeoutError, match=r"ready: 0.*lacks \['reward'\], and has \['text'\]"):
        queue.get("train", ["text", "reward"], 1, timeout=0)
    with queue.get("reward", "text", 2) as batch:
        batch.write({"reward": [len(text) for text in batch["text"]]})

    with queue.get("train", ["text", "reward"], 2) as batch:
        assert (batch.ids, dict(batch)) == (ids[:2], {"text": ["a", "bb"], "reward": [1, 2]})
    assert drain(queue, "train", ["text", "reward"]) == []
    assert drain(queue, "reward", "text") == ids[2:]
    assert drain(queue, "log", "text") == ids


def test_large_writes_and_scattered_reads_keep_each_value_with_its_row(queue):
    dense, order = torch.randn(3000, 600), np.random.default_rng(0).permutation(3000)
    queue.put({"dense": dense, "text": [str(row) * (row % 50) for row in range(3000)]}, ids=range(3000))
    queue.put({"ragged": [torch.full((row % 7,), row) for row in order]}, ids=order)

    for first in range(0, 3000, 750):
        batch = queue.get("train", ["dense", "text", "ragged"], 750)
        assert torch.equal(batch["dense"], dense[first : first + 750])
        assert batch["text"] == [str(row) * (row % 50) for row in batch.ids]
        assert [each.tolist() for each in batch["ragged"]] == [[row] * (row % 7) for row in batch.ids]


def test_rows_stay_leased_while_another_task_takes_some_of_them(queue):
    numbered(queue, 0, 1, 2)
    held = queue.get("train", "x", 3)
    assert (drain(queue, "log", size=1), drain(queue)) == ([0], [])

    held.release()
    assert drain(queue) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_nested_tensor_returns_nested(queue, layout):
    rows = [torch.rand(2, 3), torch.rand(1, 3)]
    queue.put({"x": torch.nested.as_nested_tensor(rows, layout=layout)})
    got = queue.get("train", "x", 2)["x"]

    assert (got.is_nested, got.layout) == (True, layout)
    assert [each.tolist() for each in got.unbind()] == [each.tolist() for each in rows]


def test_batches_convert_to_tensordicts_and_back(queue):
    fields = {
        "dense": torch.ones(2, 3, dtype=torch.bfloat16),
        "ragged": [np.arange(3), np.arange(1)],
        "reward": [0.1, 0.2],
        "done": [True, False],
        "text": ["a", "b"],
        "lists": [[1, {"k": 2}], [3]],
    }
    queue.put(fields)
    queue.partition("copy").put(queue.get("copy", list(fields), 2).to_tensordict())
    data = queue.partition("copy").get("train", list(fields), 2).to_tensordict()

    assert isinstance(data, TensorDict) and data.batch_size == (2,)
    assert data["dense"].dtype == torch.bfloat16 and data["ragged"].layout == torch.jagged
    assert [each.tolist() for each in data["ragged"].unbind()] == [[0, 1, 2], [0]]
    for name in ("reward", "done", "text", "lists"):
        assert data.get(name).tolist() == fields[name]


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        ([0, 0.5], torch.float64),
        ([True, 2], torch.int64),
        ([np.float32(0.5), 1, torch.tensor(2)], torch.float64),
        ([2**53 + 1, 0.5], None),
        ([None, 0.5], None),
    ],
)
def test_mixed_numbers_become_a_tensor_if_one_holds_them(queue, column, dtype):
    queue.put({"x": column})
    got = queue.get("train", "x", len(column)).to_tensordict().get("x")

    assert (got.dtype if torch.is_tensor(got) else None, got.tolist()) == (dtype, column)


def test_balanced_ranks_get_even_lengths_and_the_same_number_of_batches(queue):
    queue.put({"token_ids": [[0] * length for length in (90, 80, 70, 10, 20, 30, 5)]})
    queue.finish()

    def lengths(rank):
        batch = queue.get("train", "token_ids", 3, sampler=Balanced(rank, 2))
        return batch and (batch.ack() or sorted(map(len, batch["token_ids"])))

    assert [lengths(0) for _ in range(3)] == [[20, 30, 90], [5], None]
    assert [lengths(1) for _ in range(3)] == [[10, 70, 80], [], None]


def test_a_share_goes_back_to_its_rank_unless_the_ranks_change(queue):
    numbered(queue, *range(8), groups=[0, 1, 2, 3] * 2)
    first, second = (Balanced(rank, 2, by="x", groups=True) for rank in range(2))
    batch = queue.get("train", "x", 1, sampler=first)
    batch.release()

    assert batch.ids == [0, 4]
    assert drain(queue, size=1, sampler=second) == [1, 5]
    assert drain(queue, size=1, sampler=second) == [3, 7]
    assert drain(queue, size=1, sampler=first) == [0, 4]
    assert drain(queue, sampler=Balanced(0, 1, by="x", groups=True)) == [2, 6]


def test_a_users_sampler_chooses_rows_and_their_order(queue):
    queue.put({"x": ["aa", "a", "aaaa", "aaa"]}, ids=range(4))
    rivals = []

    def longest_and_shortest(rows, size):
        if rivals:
            rivals.pop()()
        rows.sort(key=lambda row: row.lengths["x"])
        return [rows[-1], rows[0]] if len(rows) >= size else None

    batch = queue.get("train", "x", 2, sampler=longest_and_shortest)
    assert (batch.ids, batch["x"]) == ([2, 1], ["aaaa", "a"])

    rivals.append(lambda: drain(queue, size=1))
    with pytest.raises(TimeoutError):
        queue.get("train", "x", 2, sampler=longest_and_shortest, timeout=0)
    with pytest.raises(ValueError, match="each once"):
        queue.get("train", "x", 2, sampler=lambda rows, _: rows * 2)
    assert drain(queue) == [3]


def test_staleness_counts_at_reading_from_a_groups_oldest_row(tmp_path):
    with TrajectoryQueue(tmp_path, free_after="train") as queue:
        numbered(queue, 0, groups=["earlier run"], versions=WeightVersion(1, 9))
        numbered(queue, 1, 2, groups=["old"] * 2, versions=[WeightVersion(2, 5), WeightVersion(2, 3)])
        numbered(queue, 3, 4, groups=["fresh"] * 2, versions=WeightVersion(2, 4))
        queue.put({"other": [0]}, versions=1)

        assert drain(queue, "log", version=4, max_staleness=1) == [0, 1, 2, 3, 4]
        assert drain(queue, sampler=WholeGroups(), version=WeightVersion(2, 5), max_staleness=1) == [3, 4]
        assert (queue.stats().rows, queue.stats().tasks["train"].stale) == (0, 4)


def test_a_row_takes_the_version_of_fields_that_it_gains_but_not_of_a_repeat(queue):
    numbered(queue, 0, 1, 2)
    numbered(queue, 3, 4, groups=["g", "g"], versions=9)
    assert drain(queue, "early", "y") == []
    queue.put({"y": [0] * 4}, ids=range(4), versions=[0, 9, 9, 0])
    queue.put({"y": [0] * 2}, ids=[1, 4], versions=[0, 9])

    assert queue.get("log", "y", 5).versions == [0, 9, 9, 0, 0]
    for task in ("early", "late"):
        assert drain(queue, task, "y", version=9, max_staleness=1) == [1, 2]


@pytest.mark.parametrize("limit", [{"max_rows": 2}, {"max_bytes": 2}])
def test_a_full_queue_holds_new_rows_until_the_last_tasks_have_read(tmp_path, monkeypatch, limit):
    with TrajectoryQueue(tmp_path, free_after=["a", "b"], **limit) as queue, ThreadPoolExecutor() as threads:
        numbered(queue, 0, 1, groups=["g", "g"], group_size=3)
        numbered(queue, 2, groups=["g"], timeout=0)
        queue.put({"y": [0]}, ids=[0], timeout=0)
        files = sorted((tmp_path / "payloads").iterdir())
        with pytest.raises(TimeoutError, match="stayed full"):
            numbered(queue, 3, timeout=0.01)
        assert sorted((tmp_path / "payloads").iterdir()) == files

        waiters = watch_waiters(queue, monkeypatch)
        held = threads.submit(numbered, queue, 3, timeout=60)
        eventually(lambda: waiters)
        assert drain(queue, "a") == [0, 1, 2]
        with pytest.raises(TimeoutError):
            numbered(queue, 4, timeout=0)
        assert not held.done()
        assert drain(queue, "b") == [0, 1, 2]
        assert held.result() == drain(queue, "a") == [3]


def test_a_waiting_reader_holds_up_nobody(queue, monkeypatch):
    waiters = watch_waiters(queue, monkeypatch)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(queue.get, "train", "reward", 1, timeout=60)
        eventually(lambda: waiters)
        numbered(queue, 0)
        with queue.get("reward", "x", 1) as batch:
            assert not waiting.done()
            batch.write({"reward": [1.0]})
        assert waiting.result()["reward"] == [1.0]


def test_a_finished_partition_gives_what_is_left_and_then_none(queue):
    numbered(queue, 0, 1, 2, groups=["whole", "whole", "never whole"], group_size=2)
    queue.finish()
    with pytest.raises(TimeoutError):
        queue.get("train", "y", 5, sampler=WholeGroups(), timeout=0)
    queue.put({"y": [0, 1]}, ids=[0, 1])
    with pytest.raises(QueueError, match="finished"):
        numbered(queue, 3)

    last = queue.get("train", "y", 5, sampler=WholeGroups())
    with ThreadPoolExecutor() as threads, pytest.raises(TimeoutError):
        threads.submit(queue.get, "train", "y", 5, sampler=WholeGroups(), timeout=0).result()
    assert (last.ids, queue.get("train", "y", 5, sampler=WholeGroups())) == ([0, 1], None)


def test_names_are_only_text_and_partitions_are_apart(queue, tmp_path):
    odd = "../x'; DROP TABLE runs; --\" %s ?"
    other = queue.partition(odd)
    other.put({odd: [1, 2, 3]}, ids=[odd, 1, "1"], groups=[odd] * 3)
    numbered(queue, 1)

    assert drain(other, odd, odd, sampler=WholeGroups()) == [odd, 1, "1"]
    assert queue.partitions() == [odd, "default"]
    other.clear()
    assert (queue.partitions(), drain(queue)) == (["default"], [1])
    eventually(lambda: len(list((tmp_path / "queue/payloads").iterdir())) == 1)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"\x07")])
def test_damaged_values_are_named_and_the_rest_go_on(queue, tmp_path, harm):
    numbered(queue, "a", groups=["g"], group_size=3)
    harm(*(tmp_path / "queue/payloads").iterdir())
    numbered(queue, "b", "c", groups=["g", "h"], group_size=3)

    with pytest.raises(RowsLost, match=r"rows of partition 'default': 'a'.*groups: 'b'") as error:
        drain(queue)
    numbered(queue, "d", groups=["g"])
    assert (error.value.ids, drain(queue), queue.stats().lost) == (["a", "b"], ["c"], 3)
