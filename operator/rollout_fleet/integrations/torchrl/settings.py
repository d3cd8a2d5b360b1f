"""Translates TorchRL's generation settings into the fleet's sampling parameters."""

from collections.abc import Mapping
from typing import Any, cast

from rollout_fleet.client.sampling.parameters import Sampling, check_sampling

_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_sequences": "stop"}
_ALWAYS_ON = ("logprobs",)


def to_sampling(generate_kwargs: Mapping[str, Any], num_samples: int | None) -> tuple[Sampling, int | None]:
    """Returns the sampling parameters, and the number of samples if either argument gives one."""
    given = {
        _RENAMED.get(name, name): value for name, value in generate_kwargs.items() if name not in _ALWAYS_ON
    }
    if not given.pop("do_sample", True):
        given["temperature"] = 0.0
    counts = {given.pop(name, 1) for name in ("n", "num_return_sequences")} - {1}
    if num_samples is not None:
        counts.add(num_samples)
    if len(counts) > 1:
        raise ValueError(
            f"num_samples and generate_kwargs ask for different numbers of samples: {sorted(counts)}."
        )
    sampling = cast(Sampling, given)
    count = next(iter(counts), None)
    check_sampling(sampling, 1 if count is None else count)
    return sampling, count
