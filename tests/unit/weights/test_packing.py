"""The commands `weights pack` and `weights unpack`."""

import json

import pytest
from typer.testing import CliRunner

from rollout_fleet.cli.main import app
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.store.claims import reserve_epoch
from tests.support.contents import store_at
from tests.support.models.toy_weights import save_toy
from tests.unit.weights.two_blocks import assert_equal, weights


@pytest.fixture
def store(tmp_path):
    (path := tmp_path / "my store").mkdir()
    return path


@pytest.fixture
def command(store):
    def run(verb, folder, version, *flags):
        arguments = ["weights", verb, str(folder), "--store", f"file://{store}", "--version", str(version)]
        return CliRunner().invoke(app, [*arguments, *flags], catch_exceptions=False).stdout

    return run


def saved(folder, step):
    save_toy(folder, tensors=weights(step))
    (folder / "config.json").write_text(json.dumps({"step": step}))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "wandb.json").symlink_to("nowhere")
    (folder / "optimizer.pt").write_text("not for the store")
    return folder


def test_pack_and_unpack_give_back_the_folder(command, store, tmp_path):
    assert "Packed 3:1 in full" in command("pack", saved(tmp_path / "one", 1), 1, "--epoch=3")
    assert "as a delta from 3:1" in command("pack", saved(tmp_path / "two", 2), 2, "--base=1", "--epoch=3")
    command("unpack", tmp_path / "new/folder", 2, "--epoch=3")

    assert_equal(tmp_path / "new/folder/model.safetensors", 2)
    texts = {
        path.name: path.read_text()
        for path in (tmp_path / "new/folder").iterdir()
        if path.suffix != ".safetensors"
    }
    assert texts == {"config.json": '{"step": 2}', "tokenizer.json": "{}"}
    assert len(list(store.glob("epoch-3/version-2/*.side"))) == 1


def test_the_commands_refuse_mistakes_and_lose_nothing(command, store, tmp_path):
    source = saved(tmp_path / "one", 1)
    command("pack", source, 1)
    with pytest.raises(FileExistsError, match="new or empty folder"):
        command("unpack", source, 1)
    with pytest.raises(BadWeights, match=r"no version 7 in epoch 0\. Its epochs are 0"):
        command("pack", source, 8, "--base=7")

    with pytest.raises(BadWeights, match="is a trainer's"):
        command("pack", source, 1, f"--epoch={reserve_epoch(store_at(store), 1)}")

    (source / "config.json").write_text("{}")
    with pytest.raises(BadWeights, match="already published with other contents"):
        command("pack", source, 1)
    (saved(tmp_path / "partial", 1) / "vocab.json").symlink_to("nowhere")
    with pytest.raises(BadWeights, match=r"vocab\.json is missing"):
        command("pack", tmp_path / "partial", 2)

    with next(store.glob("epoch-0/version-1/*.safetensors")).open("r+b") as file:
        file.seek(5000)
        file.write(b"\xff")
    for verb, folder, version, *flags in (
        ("pack", source, 1),
        ("pack", source, 2, "--base=1"),
        ("unpack", tmp_path / "out", 1),
    ):
        with pytest.raises(BadWeights, match="tensor weight does not match"):
            command(verb, folder, version, *flags)
    assert (list((tmp_path / "out").iterdir()), len(list((store / "epoch-0").iterdir()))) == ([], 1)
