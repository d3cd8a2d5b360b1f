"""Leases and durability, with real processes that are killed."""

import gc
import pickle
import sys
import threading
from pathlib import Path

import pytest

from rollout_fleet import Balanced, LeaseLost, QueueError, TrajectoryQueue
from rollout_fleet.queue.index import leases, reading, writing
from rollout_fleet.queue.index.sqlite.database import QueueIndex
from tests.support.waiting import eventually
from tests.unit.queue.support import child

WRITER = """
queue = TrajectoryQueue(sys.argv[1])
for number in range(100_000):
    name = f"{sys.argv[2]}-{number}"
    queue.put({"name": [name] * 2, "bulk": [bytes(10_000)] * 2}, ids=[name, name + "'"])
    sys.stdout.write(name + "\\n")
"""


def test_every_write_that_returned_survives_its_killed_writer_whole(tmp_path):
    with child(WRITER, tmp_path, "a") as first, child(WRITER, tmp_path, "b") as second:
        lines = [each.stdout.readline() for _ in range(30) for each in (first, second)]
        for each in (first, second):
            each.kill()
            lines += each.stdout.readlines()

    with TrajectoryQueue(tmp_path) as queue:
        names = queue.get("check", ["name", "bulk"], 10**6, min_size=1)["name"]
        assert set(names) >= {line.decode().strip() for line in lines}
        assert len(names) == 2 * len(set(names))
        queue.close(delete=True)
    assert not tmp_path.exists()


CONSUMER = """
batch = TrajectoryQueue(sys.argv[1], lease_seconds=0.2).get("train", "x", 2)
print(*batch.ids)
sys.stdout.flush()
__import__("time").sleep(600)
"""


def test_a_killed_consumers_batch_is_handed_out_again(queue, tmp_path):
    queue.put({"x": [0, 1]}, ids=["a", "b"])
    queue.finish()
    with child(CONSUMER, tmp_path / "queue") as consumer:
        assert consumer.stdout.readline().split() == [b"a", b"b"]

    assert queue.get("train", "x", 2, timeout=60).ids == ["a", "b"]


def test_a_lease_is_renewed_while_its_batch_is_held_and_not_once_it_is_forgotten(tmp_path, wall_clock):
    with TrajectoryQueue(tmp_path, lease_seconds=0.05) as queue:
        queue.put({"x": [0]})
        batch = queue.get("train", "x", 1)
        wall_clock.skip(100)
        backend = queue._connection.backend
        eventually(lambda: backend.run(QueueIndex.value, "SELECT deadline FROM leases") > wall_clock.time())
        with pytest.raises(TimeoutError):
            queue.get("train", "x", 1, timeout=0)

        del batch
        gc.collect()
        eventually(lambda: queue._connection._renewer is None)
        wall_clock.skip(100)
        assert queue.get("train", "x", 1, timeout=0)["x"] == [0]


def test_a_reader_that_lost_its_lease_can_neither_write_nor_acknowledge(queue, wall_clock):
    queue.put({"x": [0]})
    late = queue.get("reward", "x", 1)
    wall_clock.skip(100)
    again = queue.get("reward", "x", 1, timeout=0)

    for call in (lambda: late.write({"reward": [-1]}), late.ack):
        with pytest.raises(LeaseLost):
            call()
    again.write({"reward": [1]})
    assert queue.get("train", "reward", 1)["reward"] == [1]


def test_the_values_of_a_write_that_broke_off_are_deleted_an_hour_later(
    queue, tmp_path, monkeypatch, wall_clock
):
    store, files = queue._connection.store, tmp_path / "queue/payloads"
    write = store.write
    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(store, "write", lambda chunks: sys.exit(write(chunks)))
        queue.put({"x": [0]})
    (orphan,) = files.iterdir()
    queue.put({"x": [1]})
    assert orphan.exists()

    wall_clock.skip(3601)
    queue.put({"x": [2]})
    eventually(lambda: not orphan.exists())
    assert queue.get("train", "x", 2)["x"] == [1, 2]


def test_a_call_that_is_sent_twice_counts_once(queue, monkeypatch):
    """Ray sends a call again if the actor died before it answered."""
    run = queue._connection.backend.run

    def twice(operation, *arguments):
        if operation in (writing.commit, reading.take, reading.claim, leases.acknowledge):
            run(operation, *arguments)
        return run(operation, *arguments)

    monkeypatch.setattr(queue._connection.backend, "run", twice)
    queue.put({"x": [0, 1, 2]})
    for sampler, expected in ((None, [0]), (lambda rows, _: rows[-1:], [2]), (Balanced(0, 1, by="x"), [1])):
        with queue.get("train", "x", 1, sampler=sampler, timeout=0) as batch:
            assert batch["x"] == expected
    assert (queue.stats().rows, queue.stats().tasks["train"].done) == (3, 3)


def test_an_error_in_the_block_puts_the_batch_back(queue):
    queue.put({"x": [0]})
    with pytest.raises(ZeroDivisionError), queue.get("train", "x", 1) as batch:
        print(1 / batch["x"][0])

    assert queue.get("train", "x", 1, timeout=0).ids == batch.ids
    with pytest.raises(QueueError, match="was released"):
        batch.ack()


def test_closing_frees_leases_threads_and_files_and_deleting_frees_the_rows(tmp_path):
    def open_files():
        return [path for path in Path("/proc/self/fd").iterdir() if path.resolve().is_relative_to(tmp_path)]

    (tmp_path / "notes.txt").touch()
    threads = set(threading.enumerate())
    with TrajectoryQueue(tmp_path) as queue:
        queue.put({"x": [0]})
        batch, pickled = queue.get("train", "x", 1), pickle.dumps(queue)
    assert (set(threading.enumerate()) - threads, open_files()) == (set(), [])
    with pytest.raises(QueueError, match="closed"):
        queue.stats()

    with pickle.loads(pickled) as copy, TrajectoryQueue(tmp_path) as other:
        assert copy.get("train", "x", 1, timeout=0).ids == batch.ids
        copy.close(delete=True)
        with pytest.raises(QueueError, match="was deleted"):
            other.put({"x": [1]})
    assert list(tmp_path.iterdir()) == [tmp_path / "notes.txt"]


def test_a_closed_queue_can_be_deleted_and_no_pickle_brings_it_back(tmp_path):
    with TrajectoryQueue(tmp_path / "a ?#%20 queue") as queue:
        queue.put({"x": [0]})
        pickled = pickle.dumps(queue)
    for _ in range(2):
        queue.close(delete=True)

    with pickle.loads(pickled) as copy, pytest.raises(QueueError, match="There is no queue in"):
        copy.put({"x": [1]})
    assert list(tmp_path.iterdir()) == []


def test_closing_a_partitions_handle_releases_only_its_own_batches(queue):
    queue.put({"x": [0, 1]})
    kept = queue.get("train", "x", 1)
    with queue.partition("default") as view:
        released = view.get("train", "x", 1)

    assert queue.get("train", "x", 2, min_size=1, timeout=0).ids == released.ids
    kept.ack()


FORKER = """
import os, pickle
from rollout_fleet import QueueError

queue, closed = TrajectoryQueue(sys.argv[1]), TrajectoryQueue(sys.argv[2])
queue.put({"x": ["before"]})
closed.close()
wait, go = os.pipe()
if not os.fork():
    os.read(wait, 1)
    copy = pickle.loads(pickle.dumps(queue))
    for each in (queue, copy, *sys.argv[1:]):
        try:
            handle = TrajectoryQueue(each) if isinstance(each, str) else each
            print(len(handle.put({"x": ["child"]})))
        except QueueError as error:
            print("'spawn'" in str(error))
    queue.close()
    sys.exit()
queue.put({"x": ["after"]})
os.write(go, b"!")
os.wait()
print(*queue.get("train", "x", 9, min_size=1)["x"])
"""


def test_a_forked_child_is_refused_a_queue_that_was_open_and_does_it_no_harm(tmp_path):
    with child(FORKER, tmp_path / "open", tmp_path / "closed") as process:
        assert process.stdout.read().split() == b"True True True 1 before after".split()
