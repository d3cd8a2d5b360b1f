"""Fleets that share a store neither serve each other's versions unasked, nor delete them."""

from pathlib import Path

import numpy as np
import pytest

from rollout_fleet import FleetError, WeightVersion
from rollout_fleet.api.storage import WeightStore
from rollout_fleet.client.publish.targets import StoreTarget
from rollout_fleet.client.runs.rollback import find_stored
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.store.claims import (
    Claim,
    add_pin,
    read_claim,
    read_pins,
    remove_pin,
    reserve_epoch,
)
from rollout_fleet.weights.store.paths import version_folder
from rollout_fleet.weights.store.process_group import ProcessGroup
from rollout_fleet.weights.store.writer import store_version
from tests.support.contents import bytes_of, contents_of, store_at
from tests.support.models.training_steps import arrays_at


def epoch_to_pin(folder, runs, number):
    """Each run is a fleet's name, or None for a writer that leaves no record, and its versions."""
    store = store_at(folder)
    for fleet, numbers in runs:
        epoch = reserve_epoch(store, 1, fleet and Claim(fleet, min(numbers, default=0)))
        for version in (WeightVersion(epoch, each) for each in numbers):
            store_version(version_folder(store, version), version, contents_of({"weight": np.ones(2, "f4")}))
    uri = find_stored(WeightStore(uri=store.uri, claim_name="weights"), number, None).uri
    return Path(uri).parent.name


@pytest.mark.parametrize(
    ("runs", "epoch"),
    [
        ([("rl/a", [0, 4]), ("rl/a", [3, 4])], "epoch-2"),
        ([("rl/a", [0, 4, 5]), ("rl/a", [5, 6])], "epoch-1"),
        ([("rl/a", [0, 4]), ("rl/b", [])], "epoch-1"),
        ([(None, [0, 4]), (None, [5])], "epoch-1"),
    ],
    ids=["trained again", "resumed later", "another fleet wrote nothing", "only one has it"],
)
def test_pin_finds_the_version_of_the_latest_run(tmp_path, runs, epoch):
    assert epoch_to_pin(tmp_path, runs, 4) == epoch


@pytest.mark.parametrize(
    ("runs", "doubt"),
    [
        ([("rl/a", [0, 4]), ("rl/b", [0, 4])], "epoch 1 of rl/a and epoch 2 of rl/b"),
        ([("rl/a", [0, 4]), ("rl/b", [0, 3])], "rl/a, rl/b all publish there"),
        ([("rl/a", [0, 4]), ("rl/a", [0, 3])], "later run of epoch 2 has no such version"),
        ([(None, [4]), (None, [4])], "does not say whose"),
    ],
)
def test_pin_asks_for_the_epoch_if_the_version_may_be_another_runs(tmp_path, runs, doubt):
    with pytest.raises(FleetError, match=f"{doubt}.*Give the epoch"):
        epoch_to_pin(tmp_path, runs, 4)


def test_a_pinned_version_stays_whole_until_it_is_released(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout_fleet.client.publish.targets.SNAPSHOT_EVERY", 3)
    store, pinned, last = store_at(tmp_path), WeightVersion(1, 2), None
    target = StoreTarget(store)
    add_pin(store, pinned, "uid")
    for version in (WeightVersion(1, number) for number in range(9)):
        _, last = target.write(
            version, contents_of(arrays_at(version.version)), last, ProcessGroup(), keep=False
        )
        target.shorten_chain(last, ProcessGroup())
        target.prune(version, 1)

    with open_checkpoint(version_folder(store, pinned)).rebuilt() as tensors:
        assert bytes_of(tensors) == {"weight": arrays_at(2)["weight"].tobytes()}
    remove_pin(store, pinned, "uid")
    target.prune(version, 1)
    assert not version_folder(store, pinned).names()


def test_the_stored_sample_of_format_1():
    store = store_at(Path(__file__).parents[1] / "samples/claims-format-1")

    assert (read_claim(store, 3), read_pins(store, 3)) == (Claim("rl/policy", 400), {WeightVersion(3, 420)})
