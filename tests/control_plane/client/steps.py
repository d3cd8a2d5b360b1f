"""What the client's tests do again and again."""

import torch
from typer.testing import CliRunner

from rollout_fleet.cli.main import app
from tests.support.models.toy_tokens import fingerprint
from tests.support.models.toy_weights import toy_tensors


def weights(seed):
    return {name: torch.from_numpy(array) for name, array in toy_tensors(seed).items()}


def diverged():
    return weights(2) | {"model.norm.weight": torch.full((4,), torch.nan)}


def all_hold(simulated, tensors):
    """Returns whether every engine has exactly these weights."""
    expected = fingerprint({name: tensor.detach().float().numpy() for name, tensor in tensors.items()})
    return {engine.weights for engine in simulated.engines.values()} == {expected}


def command(kubectl, *arguments):
    """Returns what `rollout-fleet` prints. It runs in this process, which saves seconds of imports."""
    words = [*map(str, arguments), "-n", kubectl.namespace]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout
