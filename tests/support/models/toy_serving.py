"""The toy model as a trainer publishes it and a simulated engine serves it. Version N has the seed N."""

import torch

from rollout_fleet import Probe
from tests.support.generating import sample
from tests.support.models.toy_tokens import cold_tokens, fingerprint, prompt_logprobs
from tests.support.models.toy_weights import toy_tensors

_PROBE_TOKENS = list(range(3, 20))


def model(seed):
    """Returns a trainer's state dict."""
    return {name: torch.from_numpy(array) for name, array in toy_tensors(seed).items()}


def probe_for(seed):
    """Returns a probe that only the weights of `seed` pass."""
    return Probe(_PROBE_TOKENS, prompt_logprobs(fingerprint(toy_tensors(seed)), _PROBE_TOKENS))


def assert_true_labels(trajectory):
    """Checks that each token was sampled by the version that it names, from that version's own KV."""
    labels = list(filter(None, trajectory.versions))
    expected = {label: cold_tokens(label.version, len(labels)) for label in set(labels)}
    assert trajectory.sampled_ids == [expected[label][position] for position, label in enumerate(labels)]
    assert labels == sorted(labels) != []


async def assert_serves(fleet, number):
    trajectory = await sample(fleet)
    assert trajectory.versions[-1].version == number
    assert_true_labels(trajectory)


def hold_at(engine, length):
    """Lets the engine's sequences make no more than `length` tokens, until the test raises `engine.most`."""
    decode, engine.most = engine._decode, length
    engine._decode = lambda sequence: len(sequence.tokens) < engine.most and decode(sequence)


def has_made(engine, length):
    """Returns whether the engine has sequences, and each has `length` tokens."""
    return engine.sequences and all(len(each.tokens) == length for each in engine.sequences)
