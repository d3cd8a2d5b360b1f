"""What goes into a queue comes out the same, and so does what an earlier release wrote."""

import shutil
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollout_fleet import Group, QueueError, Trajectory, TrajectoryQueue, WeightVersion, WholeGroups
from rollout_fleet.queue.samplers import balance
from rollout_fleet.queue.storage import columns

SAMPLE = Path(__file__).parents[1] / "samples/queue-format-1"
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]


def tensor_of(dtype, shape):
    return torch.arange(int(np.prod(shape))).to(dtype).reshape(shape)


def array_of(dtype, shape):
    return np.arange(int(np.prod(shape))).astype(dtype).reshape(shape)


shapes = st.lists(st.integers(0, 3), max_size=3)
arrays = st.builds(tensor_of, st.sampled_from(DTYPES), shapes) | st.builds(
    array_of, st.sampled_from(["?", "<i2", ">i4", "f2", "c8", "U3", "S2", "M8[s]"]), shapes
)
texts = st.text("aé\0\n😀\ud800", max_size=3)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | texts
    | st.binary(max_size=3)
    | arrays,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(texts | st.integers(), inner, max_size=2)
    ),
    max_leaves=5,
)


def plain(value):
    """Equal only for the same types, shapes and bits."""
    if torch.is_tensor(value):
        return value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return type(value), [plain(each) for each in value]
    if isinstance(value, dict):
        return dict, plain(list(value.items()))
    return type(value), struct.pack("d", value) if isinstance(value, float) else value


def round_trip(column):
    data, sizes, encodings, _ = columns.encode("x", column)
    return columns.decode(bytearray(data), sizes, encodings)


@given(st.lists(values, max_size=3))
def test_a_list_of_any_values_returns_as_it_went_in(column):
    assert plain(round_trip(column)) == plain(column)


@given(arrays.filter(lambda array: array.ndim and len(array)))
def test_a_dense_column_returns_dense(column):
    assert plain(round_trip(column)) == plain(column)


def test_views_and_odd_values_return_as_they_went_in():
    square = torch.arange(9.0).reshape(3, 3)
    for column in (
        square.T,
        square[:1, 1],
        torch.ones(1).expand(3),
        square.clone().requires_grad_(),
        (square * 1j).conj(),
        square.numpy()[::-1, ::2],
        np.array([(1, [0.5, 2]), (3, [4, 5])], [("a b\n", ">i2"), ("é", "f4", 2)]),
        [np.zeros(2, np.dtype("i1,f8", align=True)), np.ones(1, "i4,f4")[0]],
        [np.float32(1.5), np.str_(""), {2**70: "\ud800", "\ud800": 1}],
    ):
        assert plain(round_trip(column)) == plain(column)


@given(st.lists(st.integers(0, 100), max_size=24), st.integers(1, 5))
def test_balanced_shares_have_every_item_once_and_even_counts(lengths, ranks):
    shares = balance(lengths, ranks)

    assert sorted(place for share in shares for place in share) == list(range(len(lengths)))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


SAMPLE_FIELDS = {
    "dense": tensor_of(torch.bfloat16, (2, 2)),
    "ragged": [np.arange(3), np.arange(1)],
    "other": [{"a": (1, 2**70), "b": torch.ones(1)}, "\ud800é"],
}
SAMPLE_GROUP = Group(
    prompt="Hi",
    index=7,
    metadata={"answer": 4},
    trajectories=[
        Trajectory(
            token_ids=[1, 2, 3],
            loss_mask=[False, True, True],
            logprobs=[0.0, -0.1, -0.2],
            versions=[None, WeightVersion(1, 9), WeightVersion(2, 0)],
            text="ab",
            finish_reason="stop",
            reward=0.5,
            oldest_version=WeightVersion(1, 8),
        )
    ],
)


@pytest.mark.parametrize("stored_format", [1, 2])
def test_a_queue_of_each_format_is_read(tmp_path, stored_format):
    with TrajectoryQueue(
        shutil.copytree(SAMPLE.with_name(f"queue-format-{stored_format}"), tmp_path / "queue")
    ) as queue:
        batch = queue.get("train", list(SAMPLE_FIELDS), 1, sampler=WholeGroups(), timeout=0)
        rollouts = queue.partition("rollouts").get(
            "train", [*queue.TRAJECTORY_FIELDS, "reward"], 1, timeout=0
        )

        assert (batch.ids, batch.group_ids, batch.versions) == (["a", 1], ["g", "g"], [3, 3])
        assert plain(dict(batch)) == plain(SAMPLE_FIELDS)
        assert rollouts.to_groups() == [SAMPLE_GROUP]
        assert queue.stats().tasks["reward"].done == 2


@pytest.mark.parametrize(
    ("change", "complaint"),
    [("user_version = 3", "needs a newer"), ("application_id = 5", "another program's")],
)
def test_an_index_that_it_does_not_know_is_left_alone(tmp_path, change, complaint):
    index = shutil.copytree(SAMPLE, tmp_path / "queue") / "ledger.sqlite"
    with closing(sqlite3.connect(index)) as database:
        database.execute(f"PRAGMA {change}")
    before = index.read_bytes()

    with pytest.raises(QueueError, match=complaint):
        TrajectoryQueue(index.parent)
    assert index.read_bytes() == before
