"""Samples of everything that users store. Every later release must still open them, so never edit one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import WeightSync
from rollout_fleet.protocol.ledger import Ledger
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.manifest import record_tensors

SAMPLES = Path(__file__).parent / "samples"


def sample(name):
    return yaml.safe_load((SAMPLES / name).read_text())


def test_a_published_version_of_format_1():
    checkpoint = open_checkpoint(SAMPLES / "version-format-1")
    checkpoint.verify(
        record_tensors(checkpoint.tensors, {name: each.hash() for name, each in checkpoint.tensors.items()})
    )

    assert {
        name: (each.dtype, each.shape, b"".join(each.chunks()).hex())
        for name, each in checkpoint.tensors.items()
    } == {
        "model.embed_tokens.weight": ("BF16", (2, 2), "803f004040408040"),
        "model.norm.weight": ("F32", (1,), "0000003f"),
    }


def test_a_delta_of_the_codec_gaps_zstd():
    checkpoint = open_checkpoint(SAMPLES / "store-gaps-zstd/epoch-0/version-2")
    bits = np.frombuffer(b"".join(checkpoint.tensors["weight"].chunks()), "<u2")

    assert {place: bits[place] for place in np.flatnonzero(bits != 0x3F80)} == {
        0: 0x3F81,
        300: 0x3F7F,
        599: 0xBF80,
    }
    assert (checkpoint.deltas, b"".join(checkpoint.tensors["frozen"].chunks()).hex()) == (1, "0000003f")


def test_a_published_version_of_a_later_format_asks_for_an_upgrade(tmp_path):
    shutil.copytree(SAMPLES / "version-format-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "rollout-fleet.json").write_text('{"format": 2, "codec": "full"}')

    with pytest.raises(BadWeights, match="Upgrade Rollout Fleet"):
        open_checkpoint(tmp_path)


def test_a_ledger_of_format_1():
    target = Ledger.from_config_map(sample("ledger-format-1.yaml")).target

    assert (target.version, target.uri) == (WeightVersion(1, 1), "file:///weights/epoch-1/version-1")


@pytest.mark.parametrize(("model", "name"), [(RolloutReplica, "rolloutreplica"), (WeightSync, "weightsync")])
def test_resources_of_v1alpha1_open_whole(model, name):
    stored = sample(f"{name}-v1alpha1.yaml")
    opened = model.model_validate(stored).model_dump(mode="json", by_alias=True, exclude_unset=True)

    assert (opened["spec"], opened["status"]) == (stored["spec"], stored["status"])
