"""Writes that no reader sees half done."""

from pathlib import Path

import pytest

from rollout_fleet.runtime.durable import write_atomically, write_durably

both_writes = pytest.mark.parametrize("write", [write_atomically, write_durably])


@both_writes
@pytest.mark.parametrize("data", [b"", b"new"])
def test_a_write_replaces_the_whole_file(tmp_path, write, data):
    (path := tmp_path / "state").write_bytes(b"an older and longer state")
    write(path, data)

    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, data)]


@both_writes
def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path, write, monkeypatch):
    def fail(*_):
        raise OSError("The disk failed.")

    (path := tmp_path / "state").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(OSError, match="disk failed"):
        write(path, b"new")

    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"old")]
