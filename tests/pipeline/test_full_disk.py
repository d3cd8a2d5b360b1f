"""The queue on a small file system that really fills up."""

import subprocess
import sys

import pytest

ON_A_FULL_DISK = """
import contextlib, itertools, os, sys
from pathlib import Path
from rollout_fleet import QueueError, TrajectoryQueue

disk, ending = Path(sys.argv[1]), sys.argv[2]

def take_all_space():
    with contextlib.suppress(OSError), open(disk / "other", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))

queue = TrajectoryQueue(disk / "queue")
for written in itertools.count(0, 4):
    try:
        queue.put({"x": [bytes(5000)] * 4}, ids=range(written, written + 4))
    except QueueError as error:
        assert "is full, so nothing was written" in str(error), error
        break
assert written > 100
queue.close()
take_all_space()

queue = TrajectoryQueue(disk / "queue")
for row in range(written):
    take_all_space()
    with queue.get("train", "x", 1, timeout=0) as batch:
        assert (batch.ids, batch["x"]) == ([row], [bytes(5000)])
    with contextlib.suppress(QueueError):  # a producer that keeps trying takes nothing from the readers
        queue.put({"x": [bytes(5000)]})
take_all_space()
if ending == "clear":
    queue.clear()
    queue.put({"x": [bytes(5000)]})
    take_all_space()
queue.close(delete=True)
assert os.listdir(disk) == ["other"]
"""


@pytest.mark.parametrize("ending", ["clear", "delete"])
def test_a_queue_on_a_full_disk_can_be_opened_read_cleared_and_deleted(tmp_path, ending):
    mount = 'mount -t tmpfs -o size=6m none "$1" && exec "$2" -c "$3" "$1" "$4"'
    arguments = [tmp_path, sys.executable, ON_A_FULL_DISK, ending]

    subprocess.run(["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-", *arguments], check=True)
