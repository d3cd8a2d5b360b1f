"""A model that is large enough to take two blocks, at any step of training."""

import numpy as np
from safetensors.numpy import load_file

from rollout_fleet.weights.format.blocks import BLOCK_BYTES
from tests.support.models.toy_weights import load_staged

SIZE = BLOCK_BYTES // 2 + 1000


def weights(step):
    weight = np.arange(SIZE).astype(np.uint16) % 0x3000
    for earlier in range(step):
        weight[earlier :: 997 + earlier] += 1
    return {"weight": weight.view(np.float16), "frozen": np.ones(3, np.float32)}


def assert_equal(path, step):
    """Checks a safetensors file, or the record of a host copy."""
    load = load_file if path.suffix == ".safetensors" else load_staged
    assert {name: array.tobytes() for name, array in load(path).items()} == {
        name: array.tobytes() for name, array in weights(step).items()
    }
