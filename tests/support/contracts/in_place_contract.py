"""The write path of a swap in place, with no vLLM. A subclass names the device."""

import numpy as np
import pytest
import torch

from rollout_fleet.plugin.worker.learning.plain_loading import learn_plain_model
from rollout_fleet.plugin.worker.proof.placement import Placement, as_bits, holds
from rollout_fleet.plugin.worker.strategies.edits import (
    GivenUp,
    budget_for,
    find_edits,
    follow_changes,
    within,
)
from rollout_fleet.plugin.worker.strategies.writes import Drifted, Write

SHAPES = {"q": (64, 48), "k": (32, 48), "out": (48, 64), "scale": ()}


class Rank(torch.nn.Module):
    """The second of two ranks: rows of `q` and `k` fused and padded, and columns of `out`."""

    def __init__(self, device, weights, dtype=torch.bfloat16):
        super().__init__()
        for name, shape in {"qk": (50, 48), "out": (48, 32), "scale": ()}.items():
            self.register_parameter(
                name, torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device), False)
            )
        self.load_weights(weights.items())

    def load_weights(self, weights):
        for name, tensor in weights:
            match name:
                case "q":
                    self.qk.data[:32].copy_(tensor[32:])
                case "k":
                    self.qk.data[32:48].copy_(tensor[16:])
                case "out":
                    self.out.data.copy_(tensor[:, 32:])
                case "scale":
                    self.scale.data.copy_(tensor)

    def bits(self):
        return [as_bits(parameter.data).tolist() for parameter in self.parameters()]


def checkpoint(seed, share=1.0, base=None):
    torch.manual_seed(seed)
    fresh = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    if base is None:
        return fresh
    return {name: each.where(torch.rand_like(each) < share, base[name]) for name, each in fresh.items()}


def changes_between(old, new):
    """Returns a reader that gives each tensor's changes in two parts, as if it lay in two blocks."""

    def changes(name):
        before, after = old[name].view(-1), new[name].view(-1)
        for indices in (before != after).nonzero().view(-1).chunk(2):
            yield indices.numpy(), before[indices], after[indices]

    return changes


class InPlaceContract:
    device = None

    def prepare(self, new, dtype=torch.bfloat16, from_delta=False):
        rank = Rank(self.device, checkpoint(0), dtype)
        placements = learn_plain_model(rank, checkpoint(0)).placements
        if from_delta:
            return rank, follow_changes(placements, changes_between(checkpoint(0), new))
        return rank, within(budget_for(placements), find_edits(placements, new.__getitem__))

    @pytest.mark.parametrize("seed", range(1, 6))
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
    @pytest.mark.parametrize("from_delta", [False, True])
    def test_edits_give_what_a_cold_load_gives_in_the_same_memory_and_can_be_undone(
        self, monkeypatch, seed, dtype, from_delta
    ):
        for name in ("_CPU_ELEMENTS", "_DEVICE_ELEMENTS"):
            monkeypatch.setattr(f"rollout_fleet.plugin.worker.proof.placement.{name}", 100 * seed)
        new = checkpoint(seed, 0.03, checkpoint(0)) | {"scale": torch.tensor(2.0)}
        rank, edits = self.prepare(new, dtype, from_delta)
        write = Write(edits)
        addresses = [parameter.data_ptr() for parameter in rank.parameters()]
        assert rank.bits() == Rank(self.device, checkpoint(0), dtype).bits()

        assert write.apply() is None
        assert rank.bits() == Rank(self.device, new, dtype).bits()
        assert [parameter.data_ptr() for parameter in rank.parameters()] == addresses

        assert write.undo() is None
        assert rank.bits() == Rank(self.device, checkpoint(0), dtype).bits()

    def test_drift_shows_in_the_audit_and_where_a_delta_would_write(self):
        old, new = checkpoint(0), checkpoint(1, 0.03, checkpoint(0))
        rank = Rank(self.device, old)
        placements = learn_plain_model(rank, old).placements
        rank.out.data += 1

        assert [each.tensor for each in placements if not holds(each, old[each.tensor])] == ["out"]
        with pytest.raises(Drifted, match="parameter out"):
            Write(follow_changes(placements, changes_between(old, new)))

    @pytest.mark.parametrize(
        "view",
        [
            lambda t: t,
            lambda t: t[1],
            lambda t: t[:, 1:3, ::2],
            lambda t: t[1:, :, 2].t(),
            lambda t: t[2, 3, 4],
        ],
    )
    def test_each_index_of_a_tensor_is_traced_to_where_the_loader_put_it(self, view):
        part = view(torch.arange(60).view(3, 4, 5))
        live = part.contiguous().to(self.device)
        placement = Placement("parameter", live, "tensor", part.storage_offset(), part.stride())
        picked, live_indices = placement.trace(np.arange(60))

        assert placement.is_traceable
        assert np.arange(60)[picked].tolist() == sorted(part.flatten().tolist())
        assert live.view(-1)[live_indices].tolist() == np.arange(60)[picked].tolist()

    def test_a_tensor_that_the_loader_repeats_cannot_be_traced(self):
        live = torch.zeros(2, 3, device=self.device)

        assert not Placement("parameter", live, "tensor", 0, (0, 1)).is_traceable

    def test_a_change_in_another_ranks_shard_needs_no_edit(self):
        new = checkpoint(0)
        new["q"][:32] += 1
        new["out"][:, :32] += 1

        for from_delta in (False, True):
            assert {len(edit.indices) for edit in self.prepare(new, from_delta=from_delta)[1]} == {0}

    def test_a_large_change_or_an_overflow_is_left_to_the_reload(self):
        with pytest.raises(GivenUp):
            Write(self.prepare(checkpoint(1))[1])
        overflowing = checkpoint(0) | {"scale": torch.tensor(1e6)}
        for from_delta in (False, True):
            with pytest.raises(GivenUp):
                Write(self.prepare(overflowing, torch.float16, from_delta)[1])
