"""What a queue refuses, that it says why, and that the refusal changes nothing."""

import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollout_fleet import Balanced, QueueError, TrajectoryQueue, WholeGroups

LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("fields", "more", "complaint"),
    [
        ([1], {}, "dict or a TensorDict"),
        ({}, {}, "one or more fields"),
        ({"x": "text"}, {}, "'x'.*an item for each row, not a str"),
        ({"x": [1], "y": [1, 2]}, {}, "same number of rows"),
        ({"x": [{"a": object()}]}, {}, "'x'.*holds a object"),
        ({"x": [{1, 2}]}, {}, "holds a set"),
        ({"x": [TensorDict(a=torch.ones(2))]}, {}, "'x'.*holds a TensorDict"),
        ({"x": [namedtuple("Point", "a b")(1, 2)]}, {}, "'x'.*named tuple"),
        ({"x": np.array(["a"], "T")}, {}, "'x'.*StringDType.*Use a list"),
        ({"x": [1, 2]}, {"ids": {"a", "b"}}, "ids must be a list"),
        ({"x": [1]}, {"versions": {0: 5}}, "versions must be a list"),
        ({"x": [LOOP]}, {}, "nested more than 64"),
        ({"x": [torch.eye(2).to_sparse()]}, {}, "sparse"),
        ({"x": [np.array([None])]}, {}, "object array"),
        ({"x": np.zeros((1, 2**28 + 1), np.uint8)}, {}, "the limit is 268435456"),
        ({"": [1]}, {}, "field's name must have 1 to 512"),
        ({"x": [1, 2]}, {"ids": ["a", "a"]}, "'a' is given to more than one"),
        ({"x": [1, 2]}, {"ids": "ab"}, "ids must be a list"),
        ({"x": [1]}, {"ids": ["a\0"]}, "no NUL"),
        ({"x": [1]}, {"ids": [1.5]}, "ids must be text"),
        ({"x": [1]}, {"groups": [1, 2]}, "1 rows, but groups has 2"),
        ({"x": [1]}, {"group_size": 2}, "needs groups"),
        ({"x": [1]}, {"groups": ["g"]}, "'g' has the size 1, but would get 2"),
        ({"y": [1]}, {"ids": ["first"], "groups": ["h"]}, "'first' is in group 'g'"),
        ({"x": [1]}, {"versions": -1}, "version must be from 0"),
        ({"x": [1]}, {"timeout": float("nan")}, "timeout must be 0 or more"),
        ({"x": [1] * 9}, {}, "max_rows is 8"),
    ],
)
def test_a_bad_write_is_refused_whole(tmp_path, fields, more, complaint):
    with TrajectoryQueue(tmp_path, max_rows=8) as queue:
        queue.put({"x": [0]}, ids=["first"], groups=["g"])
        before = queue.stats(), list((tmp_path / "payloads").iterdir())

        with pytest.raises((TypeError, ValueError), match=complaint):
            queue.put(fields, **more)
        assert (queue.stats(), list((tmp_path / "payloads").iterdir())) == before


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ({"fields": []}, "one or more fields"),
        ({"size": 0}, "size must be from 1"),
        ({"size": 9}, "max_rows is 8"),
        ({"min_size": 2}, "min_size must be from 1 to 1"),
        ({"sampler": WholeGroups}, r"WholeGroups\(\)"),
        ({"sampler": Balanced(0, 2)}, "goes by 'token_ids'"),
        ({"max_staleness": 1}, "needs version"),
    ],
)
def test_a_read_that_cannot_work_does_not_wait(tmp_path, more, complaint):
    with (
        TrajectoryQueue(tmp_path, max_rows=8) as queue,
        pytest.raises((TypeError, ValueError), match=complaint),
    ):
        queue.get(**{"task": "train", "fields": "x", "size": 1, "timeout": 5} | more)


def test_settings_stay_with_the_folder(tmp_path):
    with TrajectoryQueue(tmp_path, max_rows=1, free_after="train") as queue:
        queue.put({"x": [0]})
    with pytest.raises(ValueError, match=r"free_after=\['train'\]"):
        TrajectoryQueue(tmp_path, free_after="other")
    with pytest.raises(QueueError, match="cannot hold a queue"):
        TrajectoryQueue(tmp_path / "ledger.sqlite")
    with TrajectoryQueue(tmp_path) as queue, pytest.raises(TimeoutError):
        queue.put({"x": [1]}, timeout=0)


WITHOUT_EXTRAS = """
import importlib, sys
sys.modules.update(dict.fromkeys(["ray", "transfer_queue", "torchrl", "tensordict", "torch"]))
import numpy
from rollout_fleet import *

queue = TrajectoryQueue(sys.argv[1])
queue.put({"x": numpy.ones((1, 2))})
batch = queue.get("train", "x", 1)
print(batch["x"].tolist())
for name in ("ray", "transferqueue", "torchrl", None):
    try:
        importlib.import_module(f"rollout_fleet.integrations.{name}") if name else batch.to_tensordict()
    except ImportError as error:
        print(str(error).partition(": ")[2])
"""


def test_without_the_extras_the_queue_works_and_each_says_what_to_install(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS, tmp_path], text=True)

    assert printed.splitlines() == [
        "[[1.0, 1.0]]",
        *(f"pip install 'rollout-fleet[{extra}]'" for extra in ("ray", "transferqueue", "torchrl")),
        "pip install tensordict",
    ]
