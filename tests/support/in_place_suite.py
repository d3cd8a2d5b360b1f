"""The write path of a swap in place, with no vLLM. A subclass names the device."""

import threading

import pytest
import torch

from rollout_fleet.plugin.in_place import apply_edits, as_bits, find_edits
from rollout_fleet.plugin.proof import survey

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
    return (
        {name: each.where(torch.rand_like(each) < share, base[name]) for name, each in fresh.items()}
        if base
        else fresh
    )


class InPlaceSuite:
    device = None

    def prepare(self, new, dtype=torch.bfloat16):
        rank = Rank(self.device, checkpoint(0), dtype)
        return rank, find_edits(
            survey(rank, checkpoint(0).items()).placements, new.__getitem__, threading.Event()
        )

    @pytest.mark.parametrize("seed", range(1, 6))
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
    def test_edits_give_what_a_cold_load_gives_in_the_same_memory(self, monkeypatch, seed, dtype):
        for name in ("_CPU_ELEMENTS", "_DEVICE_ELEMENTS"):
            monkeypatch.setattr(f"rollout_fleet.plugin.in_place.{name}", 100 * seed)
        new = checkpoint(seed, 0.03, checkpoint(0)) | {"scale": torch.tensor(2.0)}
        rank, edits = self.prepare(new, dtype)
        addresses = [parameter.data_ptr() for parameter in rank.parameters()]
        assert rank.bits() == Rank(self.device, checkpoint(0), dtype).bits()

        assert apply_edits(edits) is None
        assert rank.bits() == Rank(self.device, new, dtype).bits()
        assert [parameter.data_ptr() for parameter in rank.parameters()] == addresses

    def test_a_change_in_another_ranks_shard_needs_no_edit(self):
        new = checkpoint(0)
        new["q"][:32] += 1
        new["out"][:, :32] += 1

        assert self.prepare(new)[1] == []

    def test_a_large_change_or_an_overflow_is_left_to_the_reload(self):
        assert self.prepare(checkpoint(1))[1] is None
        assert self.prepare(checkpoint(0) | {"scale": torch.tensor(1e6)}, torch.float16)[1] is None

    def test_a_loader_that_computes_on_the_way_gets_no_map(self):
        class Scaling(Rank):
            def load_weights(self, weights):
                super().load_weights((name, tensor * 2) for name, tensor in weights)

        known = survey(Scaling(self.device, checkpoint(0)), checkpoint(0).items())

        assert (known.placements, known.transformed) == ((), set())
