"""The delta codec, on single tensors."""

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from rollout_fleet.weights.delta import DamagedPatch, apply_patch, encode_block, largest_patch


@st.composite
def steps(draw):
    """An array of bit patterns, and the same after a few, many or all of them changed."""
    dtype = np.dtype(draw(st.sampled_from(["u1", "u2", "u4", "u8"])))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    size = draw(st.sampled_from([1, 2, 254, 255, 256, 510, 511, 5000]))
    old = np.frombuffer(random.bytes(size * dtype.itemsize), dtype)
    half = 2 ** (8 * dtype.itemsize - 1)
    edges = np.array([1, 2, 127, 128, half - 1, half, 2 * half - 128, 2 * half - 1], dtype)
    amounts = draw(st.sampled_from([random.choice(edges, size), random.permutation(old)]))
    changes = random.random(size) < draw(st.sampled_from([0, 0.002, 0.02, 0.5, 1]))
    changes[draw(st.lists(st.sampled_from([0, -1])))] = True
    return old, np.where(changes, old + amounts, old)


def patch_for(old, new):
    return encode_block(old.view(np.uint8).data, new.view(np.uint8).data, old.itemsize)


def applied(patch, *blocks):
    return b"".join(apply_patch(patch, [block.view(np.uint8).data for block in blocks], blocks[0].itemsize))


@given(steps())
def test_a_patch_restores_every_bit(step):
    old, new = step
    patch = patch_for(old, new)

    assert applied(patch + patch_for(new, old), old, new) == new.tobytes() + old.tobytes()
    assert len(patch) <= largest_patch(old.nbytes)


@given(steps(), st.data())
def test_a_damaged_patch_is_refused_or_gives_a_tensor_for_the_hash_to_judge(step, data):
    old, new = step
    patch = bytearray(patch_for(old, new))
    patch[data.draw(st.integers(0, len(patch) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        assert len(applied(bytes(patch), old)) == old.nbytes
    except DamagedPatch as error:
        assert str(error)


@given(steps(), st.data())
def test_a_patch_of_the_wrong_length_is_refused(step, data):
    patch = patch_for(*step)
    for wrong in (patch[: data.draw(st.integers(0, len(patch) - 1))], patch + b"\0"):
        with pytest.raises(DamagedPatch):
            applied(wrong, step[0])


def test_a_patch_for_a_larger_tensor_is_refused():
    old = np.zeros(600, np.uint16)

    with pytest.raises(DamagedPatch, match="past the tensor's end"):
        applied(patch_for(old, np.eye(600, dtype=np.uint16)[599]), old[:599])


def test_a_frame_that_would_inflate_past_its_block_is_not_inflated():
    bomb = zstandard.compress(bytes(2**24))

    with pytest.raises(DamagedPatch, match="more data than it can hold"):
        applied(len(bomb).to_bytes(12, "little") + bomb, np.zeros(8, np.uint16))


def test_a_small_step_costs_about_its_entropy():
    random = np.random.default_rng(0)
    old = random.integers(0, 2**16, 2**19, dtype=np.uint16)
    new = old + (random.choice([-1, 0, 1], old.size, p=[0.005, 0.99, 0.005])).astype(np.uint16)

    assert len(patch_for(old, new)) < 1.25 * np.count_nonzero(
        old != new
    )  # the entropy is 1.14 bytes for each
