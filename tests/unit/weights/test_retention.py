"""A run deletes its old versions, but nothing that is still needed."""

import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from rollout_fleet import WeightVersion
from rollout_fleet.client.publish.targets import StoreTarget
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.store.paths import version_folder
from rollout_fleet.weights.store.process_group import ProcessGroup
from tests.support.contents import bytes_of, contents_of, store_at
from tests.support.models.training_steps import arrays_at

SOMETIMES = st.sampled_from([False, False, False, True])


@settings(max_examples=12)
@given(
    st.lists(st.tuples(SOMETIMES, SOMETIMES, st.integers(0, 4)), min_size=6, max_size=14), st.integers(1, 3)
)
def test_what_is_kept_in_use_or_recent_stays_whole_and_little_else_stays(steps, latest):
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("rollout_fleet.client.publish.targets.SNAPSHOT_EVERY", 3),
    ):
        store, last, kept, served = store_at(Path(folder)), None, set(), 0
        target = StoreTarget(store)
        for number, (keep, in_full, lag) in enumerate(steps):
            version, contents = WeightVersion(1, number), contents_of(arrays_at(number))
            _, last = target.write(version, contents, None if in_full else last, ProcessGroup(), keep=keep)
            target.shorten_chain(last, ProcessGroup())
            kept, served = kept | ({number} if keep else set()), max(served, number - lag)
            target.prune(WeightVersion(1, served), latest)

            recent = range(max(0, min(served, number + 1 - latest)), number + 1)
            for needed in {*kept, *recent}:
                with open_checkpoint(version_folder(store, WeightVersion(1, needed))).rebuilt() as tensors:
                    assert bytes_of(tensors) == {"weight": arrays_at(needed)["weight"].tobytes()}
            left = [int(name.partition("-")[2]) for name in (store / "epoch-1").names()]
            assert all(any(0 <= needed - each <= 2 for needed in {*kept, *recent}) for each in left)
