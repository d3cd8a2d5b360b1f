"""Checkpoints as people save them, and as they get damaged, on their way through staging."""

import asyncio
import json
import os
import pickle

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import save_file

from rollout_fleet import WeightVersion
from rollout_fleet.agent.staging.area import StagingArea
from rollout_fleet.agent.staging.fetcher import GRACE_SECONDS
from rollout_fleet.agent.staging.job import StagingJob
from rollout_fleet.protocol.replica import WeightUpdate
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.format.blocks import BLOCK_BYTES
from rollout_fleet.weights.store.claims import reserve_epoch
from rollout_fleet.weights.store.paths import version_folder
from rollout_fleet.weights.store.writer import store_version
from tests.support.contents import contents_of, store_at
from tests.support.models.toy_weights import LAYOUT, load_staged, save_toy, toy_tensors

CLEAN = toy_tensors(1)
EMBEDDINGS, NORM = "model.embed_tokens.weight", "model.norm.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "store" / "my run é%20" / "step 1").mkdir(parents=True)
    return path


@pytest.fixture
def stage(tmp_path):
    (tmp_path / "stage").mkdir()
    area = StagingArea(tmp_path / "stage", f"file://{tmp_path}/store", "token")
    update = WeightUpdate("id", WeightVersion(0, 1), None, None, timeout=0)
    return lambda folder, layout=LAYOUT, **fields: area.stage(
        StagingJob(replace(update, uri=f"file://{folder}", **fields), layout), print
    )


def sharded(folder, encoding="utf-8", rename=str, bom=""):
    files = {name: f"model-{index:05}-of-00003.safetensors" for index, name in enumerate(CLEAN, start=1)}
    for name, file in files.items():
        save_file({name: CLEAN[name]}, folder / file)
    text = json.dumps({"weight_map": {name: rename(file) for name, file in files.items()}}, indent=2)
    (folder / INDEX).write_text(bom + text, encoding, newline="\r\n")


def prefixed(prefix):
    return lambda folder: save_toy(folder, tensors={prefix + name: CLEAN[name] for name in CLEAN})


def changed(**tensors):
    kept = {name: value for name, value in (CLEAN | tensors).items() if value is not None}
    return lambda folder: save_toy(folder, tensors=kept)


def with_optimizer_files(folder):
    save_file(CLEAN, folder / "policy.safetensors")
    save_file({"exp_avg": np.zeros(3)}, folder / "optimizer.safetensors")
    for name in ("optimizer.pt", "training_args.bin", "._policy.safetensors"):
        (folder / name).write_bytes(b"\x80\x04")


def linked_from_a_cache(folder):
    (folder / "model.safetensors").symlink_to(save_toy(folder.parent / "blobs") / "model.safetensors")


def edited(change):
    def save(folder):
        path = save_toy(folder) / "model.safetensors"
        path.write_bytes(change(path.read_bytes()))

    return save


def without(name):
    return lambda folder: (sharded(folder), (folder / name).unlink())


SAME_AS_CLEAN = {
    "sharded": sharded,
    "index with a BOM": lambda folder: sharded(folder, "utf-8-sig"),
    "index in UTF-16": lambda folder: sharded(folder, "utf-16"),
    "index in big-endian UTF-16": lambda folder: sharded(folder, "utf-16-be", bom="\ufeff"),
    "compiled": prefixed("_orig_mod."),
    "DDP around compiled": prefixed("module._orig_mod."),
    "PEFT": prefixed("base_model.model."),
    "optimizer files beside it": with_optimizer_files,
    "linked from a cache": linked_from_a_cache,
    "tied head present": changed(**{"lm_head.weight": CLEAN[EMBEDDINGS].copy()}),
}

REFUSED = {
    "holds no .safetensors file": lambda folder: None,
    "holds no tensors": lambda folder: save_toy(folder, tensors={}),
    "lacks tensor model.norm.weight": changed(**{NORM: None}),
    r"model.norm.weight has shape \[5\], but the fleet's model has \[4\]": changed(
        **{NORM: np.zeros(5, "f4")}
    ),
    "model.norm.weight holds a NaN": changed(**{NORM: np.full(4, np.nan, "f2")}),
    "NaN or an infinity": changed(**{NORM: np.full(4, -np.inf)}),
    "model.norm.weight has dtype I32": changed(**{NORM: np.zeros(4, "i4")}),
    "has tensor v_head.weight": changed(**{"v_head.weight": np.zeros(4)}),
    "ties lm_head.weight": changed(**{"lm_head.weight": CLEAN[EMBEDDINGS] + 1}),
    "Two tensors stand for model.norm.weight": changed(**{f"module.{NORM}": np.zeros(4)}),
    "Merge the adapter": changed(**{"model.layers.0.mlp.lora_A.weight": np.zeros(4)}),
    "is cut short: it has": edited(lambda data: data[:-1]),
    "cut short inside its header": edited(lambda data: data[:20]),
    "but its header says": edited(lambda data: data + b"\0"),
    "not a safetensors file": edited(lambda data: b"<!doctype html>"),
    "git lfs pull": edited(lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
    "model-00002-of-00003.safetensors is missing": without("model-00002-of-00003.safetensors"),
    f"numbered shards but no {INDEX}": without(INDEX),
    "not a name inside that folder": lambda folder: sharded(folder, rename="../{}".format),
    "save_pretrained": lambda folder: (folder / "pytorch_model.bin").write_bytes(pickle.dumps(CLEAN)),
    "model.safetensors is missing": lambda folder: os.mkfifo(folder / "model.safetensors"),
}


@pytest.mark.parametrize("save", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
async def test_it_stages_the_same_weights_as_a_clean_one(stage, folder, save):
    save(folder)
    staged = load_staged((await stage(folder)).path)

    assert all(np.array_equal(staged[name], CLEAN[name]) for name in CLEAN)


@pytest.mark.parametrize(("cause", "save"), REFUSED.items(), ids=REFUSED)
async def test_it_is_refused_by_its_cause_and_leaves_nothing_behind(stage, folder, tmp_path, cause, save):
    save(folder)
    with pytest.raises(BadWeights, match=cause):
        await stage(folder)

    assert list(tmp_path.glob("stage/*/*")) == []


@pytest.mark.virtual_time
async def test_a_file_is_waited_for_as_long_as_it_grows_and_no_longer(stage, folder):
    path = save_toy(folder) / "model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(b"")
    staging = asyncio.create_task(stage(folder, timeout=600))
    # The first two sizes lie inside the header, where the error's text does not change.
    for size in (10, 20, len(whole) - 1):
        await asyncio.sleep(GRACE_SECONDS - 2)
        path.write_bytes(whole[:size])
    await asyncio.sleep(GRACE_SECONDS - 2)
    assert not staging.done()

    with pytest.raises(IncompleteWeights) as raised:
        await asyncio.wait_for(staging, 4)
    assert pickle.loads(pickle.dumps(raised.value)).progress == (str(path), len(whole) - 1)


async def test_a_nan_in_a_later_block_is_found(stage, folder):
    weight = np.zeros(BLOCK_BYTES, "f2")
    weight[-1] = np.nan
    layout = replace(LAYOUT, shapes={NORM: weight.shape}, required=frozenset([NORM]))

    with pytest.raises(BadWeights, match="weight holds a NaN"):
        await stage(save_toy(folder, tensors={NORM: weight}), layout)


async def test_the_digest_names_the_contents_alone(stage, folder):
    sharded(folder)
    digest = (await stage(folder)).digest

    assert (await stage(save_toy(folder / "whole"), digest=digest)).digest == digest
    with pytest.raises(BadWeights, match=f"but {digest} is expected"):
        await stage(save_toy(folder / "other", seed=2), digest=digest)


async def test_a_link_that_leaves_the_store_is_not_followed(stage, folder, tmp_path):
    (folder / "model.safetensors").symlink_to(save_toy(tmp_path / "private") / "model.safetensors")

    with pytest.raises(BadWeights, match="leads outside the weight store"):
        await stage(folder)


def publish(store, seed=1):
    version = WeightVersion(1, 1)
    folder = version_folder(store_at(store), version)
    store_version(folder, version, contents_of(toy_tensors(seed)))
    return folder.path


async def test_any_flipped_byte_of_a_published_version_is_refused_or_harmless(stage, folder):
    published = publish(folder)
    digest = (await stage(published)).digest
    refusals = 0
    for path in published.iterdir():
        clean = path.read_bytes()
        for position in range(0, len(clean), 3):
            path.write_bytes(clean[:position] + bytes([clean[position] ^ 1]) + clean[position + 1 :])
            try:
                assert (await stage(published)).digest == digest
                assert path.suffix == ".safetensors"  # only its header has bytes that mean nothing
            except BadWeights:
                refusals += 1
        path.write_bytes(clean)

    assert refusals > 250


def test_a_published_version_is_immutable(folder):
    published = publish(folder)
    assert publish(folder) == published
    with pytest.raises(BadWeights, match="already published with other contents"):
        publish(folder, seed=2)

    assert sorted(path.suffix for path in published.iterdir()) == [".json", ".safetensors"]


def test_an_epoch_in_the_store_is_never_given_out_again(folder):
    assert [reserve_epoch(store_at(folder), lowest) for lowest in (1, 1, 7, 3)] == [1, 2, 7, 8]
