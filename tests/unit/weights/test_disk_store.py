"""A store on a volume: what survives a power loss, and who may read it."""

import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.runtime.durable import write_durably
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.format.manifest import MANIFEST_NAME
from rollout_fleet.weights.packing import no_progress, pack
from rollout_fleet.weights.store.disk import DiskFolder
from tests.support.contents import store_at
from tests.support.models.tiny_llama import save_model
from tests.support.models.toy_weights import save_toy

AGENT, AGENTS_GROUP = 65532, 0
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can act as other users.")


class Disk:
    """Keeps what a power loss would leave: each file's size, and each folder's names, at its last fsync."""

    def __init__(self, monkeypatch):
        self.sizes, self.names, self.after_each_sync = {}, {}, lambda: None
        fsync = os.fsync

        def record(descriptor):
            self.after_each_sync()
            fsync(descriptor)
            found = os.fstat(descriptor)
            if stat.S_ISDIR(found.st_mode):
                self.names[found.st_ino] = {each.name: each.inode() for each in os.scandir(descriptor)}
            else:
                self.sizes[found.st_ino] = found.st_size

        monkeypatch.setattr(os, "fsync", record)

    def keeps(self, path, root):
        found = path.stat()
        is_named = self.names.get(path.parent.stat().st_ino, {}).get(path.name) == found.st_ino
        is_whole = path.is_dir() or self.sizes.get(found.st_ino) == found.st_size
        return is_named and is_whole and (path.parent == root or self.keeps(path.parent, root))


@pytest.fixture
def volume():
    """A folder that every user may enter and write in, as a new volume is."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o777)
    yield folder
    shutil.rmtree(folder)


@contextmanager
def acting_as(user, group):
    os.setegid(group)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def publish(tmp_path, store, umask=0o022):
    save_toy(tmp_path / "model", 1)
    before = os.umask(umask)
    try:
        pack(tmp_path / "model", store_at(store), WeightVersion(1, 1), None, no_progress)
    finally:
        os.umask(before)
    return store / "epoch-1" / "version-1"


def read_all(folder):
    with open_checkpoint(DiskFolder(folder)).rebuilt() as tensors:
        return tensors.hash()


def test_a_version_is_on_the_disk_before_its_manifest_appears(tmp_path, volume, monkeypatch):
    disk, version, at_first_sight = Disk(monkeypatch), volume / "epoch-1" / "version-1", []

    def look():
        if (version / MANIFEST_NAME).exists() and not at_first_sight:
            at_first_sight.extend(disk.keeps(path, volume) for path in version.glob("*.safetensors"))

    disk.after_each_sync = look
    publish(tmp_path, volume)

    assert at_first_sight == [True]
    assert all(disk.keeps(path, volume) for path in version.iterdir())


def test_a_durable_write_replaces_the_whole_file(tmp_path, monkeypatch):
    disk, path = Disk(monkeypatch), tmp_path / "state"
    path.write_bytes(b"old")
    write_durably(path, b"newer")

    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"newer", [path])
    assert disk.keeps(path, tmp_path)


def test_a_private_umask_opens_a_version_to_the_group_alone(tmp_path, volume):
    version = publish(tmp_path, volume, umask=0o077)

    assert {stat.S_IMODE(path.stat().st_mode) for path in (version.parent, version)} == {0o750}
    assert {stat.S_IMODE(path.stat().st_mode) for path in version.iterdir()} == {0o640}


@as_root
def test_an_agent_reads_what_a_trainer_in_its_group_wrote_and_a_stranger_does_not(tmp_path, volume):
    version = publish(tmp_path, volume, umask=0o077)
    written = read_all(version)

    with acting_as(AGENT, AGENTS_GROUP):
        assert read_all(version) == written
    with (
        acting_as(1234, 1234),
        pytest.raises(PermissionError, match="epoch-1 has owner 0, group 0 and mode 750"),
    ):
        read_all(version)


@as_root
def test_a_folder_that_safetensors_closed_is_refused_with_a_cure_that_works(volume):
    folder = save_model(volume / "step-1", 0)
    cure = (
        r"model.safetensors has owner 0, group 0 and mode 600, so user 65532 .*"
        r"runAsUser to 0 and runAsNonRoot to false, .* `chmod -R g\+rX`"
    )
    with acting_as(AGENT, AGENTS_GROUP), pytest.raises(PermissionError, match=cure):
        read_all(folder)
    subprocess.run(["chmod", "-R", "g+rX", folder], check=True)
    written = read_all(folder)

    with acting_as(AGENT, AGENTS_GROUP):
        assert read_all(folder) == written
