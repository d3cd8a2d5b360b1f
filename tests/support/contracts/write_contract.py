"""Fused writes, with no vLLM. A subclass names the device."""

import threading
import weakref

import numpy as np
import pytest
import torch

from rollout_fleet.plugin.worker.strategies.batches import Edit
from rollout_fleet.plugin.worker.strategies.devices import device_of
from rollout_fleet.plugin.worker.strategies.edits import GivenUp, within
from rollout_fleet.plugin.worker.strategies.writes import Drifted, Write

WIDTHS = (torch.int8, torch.int16, torch.int32, torch.int64)


def random_bits(count, dtype):
    return torch.randint(-100, 100, (count,), dtype=dtype)


def random_edits(device, seed, tensors=12, dtypes=WIDTHS):
    """Returns edits to some of many tensors, each with a margin, and all those tensors as they should end."""
    torch.manual_seed(seed)
    edits, memory, wanted = [], [], []
    for number in range(tensors):
        size = int(torch.randint(1, 400, ()))
        before = random_bits(size + 6, dtypes[number % len(dtypes)])
        after = before.clone()
        memory.append(before.to(device, copy=True))
        if number % 5:
            indices = torch.randperm(size)[: size // 3 + 1]
            after[indices + 3] += 1
            found = (indices, before[indices + 3], after[indices + 3])
            edits.append(Edit(f"p{number}", memory[-1][3:-3], *(each.numpy() for each in found)))
        wanted.append(after)
    return edits, memory, wanted


def values(tensors):
    return [each.tolist() for each in tensors]


class WriteContract:
    device = None

    def set_limit(self, monkeypatch, name, value):
        monkeypatch.setattr(device_of(torch.empty(0, device=self.device).device), name, value)

    @pytest.mark.parametrize("seed", range(4))
    @pytest.mark.parametrize("spare_bytes", [0, 1000, 2**30])
    @pytest.mark.parametrize("is_fused", [True, False])
    def test_a_write_changes_its_elements_and_no_others_and_can_be_undone(
        self, monkeypatch, seed, spare_bytes, is_fused
    ):
        self.set_limit(monkeypatch, "batch_elements", 7**seed)
        self.set_limit(monkeypatch, "spare_bytes", spare_bytes)
        self.set_limit(monkeypatch, "has_flat_addresses", is_fused)
        edits, memory, wanted = random_edits(self.device, seed)
        before = values(memory)

        write = Write(edits)
        assert values(memory) == before
        assert write.apply() is None
        assert values(memory) == values(wanted)
        assert write.undo() is None
        assert values(memory) == before

    @pytest.mark.parametrize("drifting", range(9))
    @pytest.mark.parametrize("were_others_just_read", [False, True])
    def test_one_wrong_old_value_is_found_and_its_parameter_named(self, drifting, were_others_just_read):
        edits, _, _ = random_edits(self.device, drifting)
        edit = edits[drifting]
        edits = [each._replace(was_just_read=were_others_just_read and each is not edit) for each in edits]
        edit.live_bits[edit.indices[-1]] ^= 1

        with pytest.raises(Drifted, match=f"parameter {edit.parameter} "):
            Write(edits)

    def test_a_value_that_does_not_stay_is_a_mismatch(self):
        (edit, *others), _, _ = random_edits(self.device, 0)
        rival = edit._replace(new_bits=edit.new_bits + 1)

        assert Write([*others, edit, rival]).apply() == "parameter p1 did not keep what was written to it"

    @pytest.mark.parametrize("outside", [-1, 4])
    def test_an_index_outside_its_tensor_is_refused(self, outside):
        live = torch.zeros(8, dtype=torch.int16, device=self.device)
        zero = np.zeros(1, np.int16)

        with pytest.raises(IndexError, match="parameter p"):
            Write([Edit("p", live[2:6], np.array([outside]), zero, zero + 1)])

    def test_an_edit_is_let_go_once_its_batch_is_full(self, monkeypatch):
        self.set_limit(monkeypatch, "batch_elements", 25)
        live, given, most_held = torch.zeros(1000, dtype=torch.int16, device=self.device), [], 0

        def edits():
            nonlocal most_held
            for start in range(0, 1000, 10):
                most_held = max(most_held, sum(each() is not None for each in given))
                new = np.ones(10, np.int16)
                given.append(weakref.ref(new))
                yield Edit("p", live, np.arange(start, start + 10), new - 1, new)

        assert Write(edits()).apply() is None
        assert live.all()
        assert most_held <= 3

    def test_edits_that_are_given_up_pin_no_memory(self, monkeypatch):
        self.set_limit(monkeypatch, "batch_elements", 7)
        self.set_limit(monkeypatch, "pin", lambda _: pytest.fail("A batch was pinned."))

        with pytest.raises(GivenUp):
            Write(within(100, random_edits(self.device, 0)[0]))

    def test_a_write_that_is_stopped_pins_no_further_batch(self, monkeypatch):
        """The engine stands still until the thread that prepares the write has ended."""
        stop, pinned = threading.Event(), []

        def pin(tensor):
            stop.set()
            pinned.append(tensor)
            return tensor

        self.set_limit(monkeypatch, "batch_elements", 7)
        self.set_limit(monkeypatch, "pin", pin)

        with pytest.raises(GivenUp):
            Write(random_edits(self.device, 0)[0], stop)
        assert len(pinned) == 3  # one batch's indices, old values and new values

    def test_without_flat_addresses_views_that_begin_together_are_written_apart(self, monkeypatch):
        self.set_limit(monkeypatch, "has_flat_addresses", False)
        live, zero = torch.zeros(4, dtype=torch.int16, device=self.device), np.zeros(1, np.int16)
        edits = [Edit("p", live[:end], np.array([end - 1]), zero, zero + end) for end in (2, 4)]

        assert Write(edits).apply() is None
        assert live.tolist() == [0, 2, 0, 4]

    def test_a_version_that_changes_nothing_here_is_an_empty_write(self):
        assert Write([]).apply() is None
