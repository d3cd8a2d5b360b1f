"""Weights that change a little with each step, so that every version after the first is stored as a delta."""

import numpy as np
import torch

from tests.support.models.toy_weights import toy_tensors


def toy_model_at(step):
    """Returns a state dict that fits the simulated engine."""
    tensors = {name: torch.from_numpy(array) for name, array in toy_tensors(1).items()}
    tensors["model.norm.weight"][0] = step
    return tensors


def arrays_at(step):
    """Returns one numpy array, in which each step changes one more element."""
    return {"weight": np.where(np.arange(2000) < step, 2, 1).astype("f4")}
