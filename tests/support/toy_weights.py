"""Checkpoints of a few numbers, for the simulated engine. The safetensors library writes them."""

import numpy as np
from safetensors.numpy import load_file, save_file

from rollout_fleet.protocol.engine import Layout

SHAPES = {"model.embed_tokens.weight": (8, 4), "model.layers.0.mlp.weight": (4, 4), "model.norm.weight": (4,)}
LAYOUT = Layout(
    shapes=SHAPES, required=frozenset(SHAPES), floating=frozenset(SHAPES), tied_head=True, in_place=True
)


def toy_tensors(seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, dtype=np.float32) for name, shape in SHAPES.items()}


def load_staged(path):
    return load_file(path)


def save_toy(folder, seed=1, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(toy_tensors(seed) if tensors is None else tensors, folder / "model.safetensors")
    return folder
