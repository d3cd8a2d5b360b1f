"""The queue on a disk that loses power or is remote, and beside a process that stands still."""

import os
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rollout_fleet import QueueError, TrajectoryQueue, WholeGroups
from rollout_fleet.queue.index import writing
from rollout_fleet.queue.storage.stores import FolderStore
from tests.support.waiting import eventually
from tests.unit.queue.support import child


def watch_syncs(monkeypatch, note):
    fsync = os.fsync

    def noting(descriptor):
        note(Path(f"/proc/self/fd/{descriptor}").resolve())
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)


def test_values_reach_the_disk_before_their_record_and_that_before_the_call_returns(queue, monkeypatch):
    events, commit = [], writing.commit
    queue.put({"x": [0]})
    watch_syncs(
        monkeypatch, lambda path: events.append(path.name if path.suffix or path.is_dir() else "value")
    )
    monkeypatch.setattr(writing, "commit", lambda *arguments: events.append("commit") or commit(*arguments))

    queue.put({"x": [1]})
    assert (sorted(events[:2]), events[2:]) == (["payloads", "value"], ["commit", "ledger.sqlite-wal"])
    batch = queue.get("train", "x", 2)
    for call in (batch.ack, queue.finish, queue.clear):
        events.clear()
        call()
        assert "ledger.sqlite-wal" in events


def test_calls_that_wait_for_the_disk_together_share_one_sync(queue, monkeypatch):
    queue.put({"x": range(8)})
    batches, synced, may_go_on = [queue.get("train", "x", 1) for _ in range(8)], [], threading.Event()
    watch_syncs(monkeypatch, lambda path: synced.append(path) or may_go_on.wait())

    with ThreadPoolExecutor(8) as threads:
        acks = [threads.submit(batch.ack) for batch in batches]
        eventually(lambda: queue.stats().tasks["train"].done == 8)
        time.sleep(0.2)
        has_returned = any(each.done() for each in acks)
        may_go_on.set()

    assert (has_returned, len(synced)) == (False, 2)


def test_a_sweep_does_not_inherit_the_timeout_of_the_write_that_started_it(tmp_path, monkeypatch, caplog):
    delete = FolderStore.delete

    def delete_and_lock_the_index(*arguments):
        delete(*arguments)
        rival.execute("BEGIN IMMEDIATE")
        threading.Timer(0.4, rival.rollback).start()

    with TrajectoryQueue(tmp_path) as queue:
        queue.put({"x": [0]}, ids=[0])
        with closing(sqlite3.connect(tmp_path / "ledger.sqlite", check_same_thread=False)) as rival:
            monkeypatch.setattr(FolderStore, "delete", delete_and_lock_the_index)
            queue.put({"x": [0]}, ids=[0], timeout=0)  # a repeat, whose values are garbage at once
            queue._connection.sweeper.wait()

    assert not caplog.records


def test_no_call_waits_for_values_to_be_deleted_but_closing_does(tmp_path, monkeypatch):
    may_go_on, delete = threading.Event(), FolderStore.delete

    def delete_late(*arguments):
        may_go_on.wait(10)
        delete(*arguments)

    monkeypatch.setattr(FolderStore, "delete", delete_late)

    with TrajectoryQueue(tmp_path, free_after="train") as queue:
        queue.put({"x": [0]})
        queue.get("train", "x", 1).ack()
        queue.put({"x": [1]})
        queue.clear()
        assert len(list((tmp_path / "payloads").iterdir())) == 2
        may_go_on.set()

    assert not any((tmp_path / "payloads").iterdir())


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "lustre", "fuse.gcsfuse"])
def test_a_network_file_system_is_refused_but_not_a_local_disk_within_it(tmp_path, monkeypatch, kind):
    added = {"shared": kind, "shared/scratch": "xfs"}
    mounts = [SimpleNamespace(mountpoint=str(tmp_path / name), fstype=each) for name, each in added.items()]
    real = psutil.disk_partitions(all=True)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: real + mounts)
    (tmp_path / "link").symlink_to(tmp_path / "shared")

    for name in ("shared/queue", "link/queue"):
        with pytest.raises(QueueError, match=f"network file system .{kind}.*local disk"):
            TrajectoryQueue(tmp_path / name)
    assert not (tmp_path / "shared").exists()
    for name in ("shared/scratch/queue", "shared-not/queue"):
        TrajectoryQueue(tmp_path / name).close()


STOPPED_PRODUCER = """
import os, signal
from rollout_fleet.queue.index import writing

def commit_and_stop(*arguments, commit=writing.commit):
    outcome = commit(*arguments)
    os.kill(os.getpid(), signal.SIGSTOP)
    return outcome

writing.commit = commit_and_stop
TrajectoryQueue(sys.argv[1]).put({"x": ["late"]})
"""


def test_timeouts_hold_while_a_producer_is_stopped_in_the_middle_of_a_write(queue, tmp_path):
    with child(STOPPED_PRODUCER, tmp_path / "queue") as producer, ThreadPoolExecutor() as threads:
        os.waitpid(producer.pid, os.WUNTRACED)
        patient = threads.submit(queue.get, "log", "x", 1)
        try:
            for call, arguments in ((queue.get, ("train", "x", 1)), (queue.put, ({"x": [0]},))):
                began = time.monotonic()
                with pytest.raises(TimeoutError, match="locked"):
                    call(*arguments, timeout=0.5)
                assert 0.5 <= time.monotonic() - began < 2
        finally:
            producer.send_signal(signal.SIGCONT)

        assert patient.result()["x"] == ["late"]


@pytest.mark.parametrize("backlog", ["whole", "begun", "half scored", "leased"])
def test_taking_whole_groups_costs_the_same_whatever_the_backlog(queue, backlog):
    def count_steps(groups):
        part = queue.partition(str(groups))
        rows = range(groups if backlog == "begun" else 2 * groups)
        part.put({"x": rows}, ids=rows, groups=[row % groups for row in rows], group_size=2)
        scored = rows[:groups] if backlog == "half scored" else rows
        part.put({"y": scored}, ids=scored)
        held = backlog == "leased" and part.get("train", "y", len(rows))
        part.put({"y": range(8)}, groups=list("aabbccdd"))
        part.get("train", "y", 2, sampler=WholeGroups()).ack()

        steps, database = [], queue._connection.backend._index._db
        database.set_progress_handler(lambda: steps.append(1), 1)
        part.get("train", "y", 2, sampler=WholeGroups(), holding=[]).ack()
        database.set_progress_handler(None, 1)
        del held
        return len(steps)

    assert count_steps(2000) < 1.2 * count_steps(20)
