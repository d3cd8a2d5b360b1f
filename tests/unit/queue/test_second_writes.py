"""A field of a row is written once: the same value again is harmless, and another is an error."""

import numpy as np
import pytest

from rollout_fleet import QueueError


def test_a_worker_that_writes_another_value_gets_an_error_and_writes_nothing(queue):
    queue.put({"reward": [1.0, None]}, ids=["a", "b"])
    with queue.get("judge", "reward", 2) as batch:
        batch.write({"reward": [1.0, None]})
        with pytest.raises(QueueError, match="Row 'b' already has another value in the field 'reward'"):
            batch.write({"note": ["", ""], "reward": [1.0, 0.0]})
        batch.write({"note": ["x", "y"]})
        with pytest.raises(QueueError, match="'note'"):
            batch.write({"note": ["x", "z"]})

    assert dict(queue.get("train", ["reward", "note"], 2)) == {"reward": [1.0, None], "note": ["x", "y"]}


def test_the_same_bytes_are_another_value_only_in_another_dtype_or_shape(queue):
    queue.put({"x": np.zeros((1, 4), np.int32)}, ids=[0])
    queue.put({"x": [np.zeros(4, np.int32)]}, ids=[0])

    for other in (np.zeros((1, 4), np.float32), np.zeros((1, 2, 2), np.int32)):
        with pytest.raises(QueueError, match="another value"):
            queue.put({"x": other}, ids=[0])


def test_a_task_that_redoes_a_batch_keeps_its_first_value_and_says_so(queue, caplog):
    queue.put({"text": ["a"]}, ids=["a"])
    first = queue.get("judge", "text", 1)
    first.write({"reward": [0.7]})
    first.release()
    with queue.get("judge", "text", 1) as again:
        again.write({"reward": [0.8]})
    with queue.get("other judge", "text", 1) as other, pytest.raises(QueueError, match="another value"):
        other.write({"reward": [0.8]})

    assert "Row 'a' keeps the 'reward'" in caplog.text
    assert queue.get("train", "reward", 1)["reward"] == [0.7]
