"""The tiles that a rank holds, their hashes and their steps, with no vLLM. A subclass names the device."""

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rollout_fleet.agent.staging.tile_steps import SpanSteps, split_by_tile
from rollout_fleet.plugin.worker.proof import live_tiles
from rollout_fleet.plugin.worker.proof.live_tiles import find_live_tiles, hash_on_device, to_host
from rollout_fleet.plugin.worker.proof.placement import Placement, as_bits
from rollout_fleet.plugin.worker.strategies import tile_edits
from rollout_fleet.plugin.worker.strategies.tile_edits import TileEdits
from rollout_fleet.plugin.worker.strategies.writes import Write
from rollout_fleet.plugin.worker.streamed import StepRun
from rollout_fleet.tensors.additive_hash import MODULUS, hash_run
from rollout_fleet.tensors.dtypes import dtype_name
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.weights.format.blocks import Span

SHAPE = (4, 6, 8)
PARTS = {
    "whole": lambda tensor: tensor,
    "flat": lambda tensor: tensor.view(-1),
    "one expert": lambda tensor: tensor[2],
    "rows of each expert": lambda tensor: tensor[:, 3:],
    "columns": lambda tensor: tensor[1:3, :, 4:],
    "transposed": lambda tensor: tensor[:, :2, 2:5].permute(2, 0, 1),
    "packed": lambda tensor: tensor.view(6, 4, 4, 2).permute(0, 2, 1, 3),
    "one column": lambda tensor: tensor[:, :, 5],
    "one element": lambda tensor: tensor[1, 2, 3],
}


class Steps(msgspec.Struct):
    """What the agent makes of the change from one tensor to another, in two spans that end inside a row."""

    old: torch.Tensor
    new: torch.Tensor

    @property
    def tensor_specs(self):
        return {"tensor": TensorSpec(dtype_name(self.old.dtype), SHAPE)}

    def steps(self, own):
        spec, steps = self.tensor_specs["tensor"], to_host(self.new) - to_host(self.old)
        for start, end in ((0, 77), (77, len(steps))):
            indices = np.flatnonzero(steps[start:end])
            found = SpanSteps(
                Span("tensor", start * spec.width, end * spec.width), indices, steps[start:end][indices]
            )
            yield from (StepRun(*run[1:]) for run in split_by_tile(found, spec, [own.tile]))


def values_in(tensor, tile):
    return tensor.view(-1, SHAPE[-1])[tile.row :, tile.column :][: tile.rows, : tile.columns]


class LiveTilesContract:
    device = None

    def place(self, tensor, part):
        view = part(tensor)
        live = view.clone(memory_format=torch.contiguous_format).to(self.device)
        return Placement("parameter", live, "tensor", view.storage_offset(), view.stride())

    @settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
    @given(
        part=st.sampled_from(sorted(PARTS)),
        dtype=st.sampled_from([torch.int8, torch.bfloat16, torch.float32, torch.int64]),
        band=st.sampled_from([1, 20, 2**20]),
        seed=st.integers(0, 99),
    )
    def test_steps_and_hashes_of_live_tiles_are_those_of_the_checkpoints(
        self, monkeypatch, part, dtype, band, seed
    ):
        monkeypatch.setattr(live_tiles, "_BAND_ELEMENTS", band)
        monkeypatch.setattr(tile_edits, "_HASHED_AT_ONCE", band)
        torch.manual_seed(seed)
        old, fresh = (torch.randn(2, *SHAPE) * 40).to(dtype)
        old, new = old.clone(), fresh.where(torch.rand(SHAPE) < 0.3, old)
        placement = self.place(old, PARTS[part])
        tiles = find_live_tiles(placement, SHAPE)
        before = [own.hash() for own in tiles]
        found = TileEdits(tiles, Steps(old, new))

        assert sum(own.tile.size for own in tiles) == placement.live.numel()
        assert Write(found.follow_steps()).apply() is None
        assert torch.equal(as_bits(placement.live).cpu(), as_bits(PARTS[part](new)))
        for own, base, gain in zip(tiles, before, found.hashes, strict=True):
            expected = hash_run(own.tile, 0, to_host(values_in(new, own.tile)))
            assert (
                own.hash() == hash_on_device(own.tile, own.live) == (base + gain.value) % MODULUS == expected
            )

    @pytest.mark.parametrize(
        "part",
        [lambda t: t[:, :, ::2], lambda t: t.view(-1)[3:12], lambda t: t[0, 0].expand(3, 8)],
        ids=["interleaved", "across rows", "repeated"],
    )
    def test_a_part_that_is_no_tiles_has_none(self, part):
        assert find_live_tiles(self.place(torch.zeros(SHAPE), part), SHAPE) is None

    def test_a_step_that_leads_to_a_nan_is_reported(self):
        old, new = torch.ones(SHAPE), torch.ones(SHAPE)
        new[2, 1, 1] = torch.nan
        found = TileEdits(find_live_tiles(self.place(old, PARTS["one expert"]), SHAPE), Steps(old, new))
        Write(found.follow_steps())

        assert found.non_finite == "tensor"
