"""A check that an engine computes with a version's weights what the trainer computes with them."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, structs

MAX_PROBE_TOKENS = 8192
DEFAULT_TOLERANCE = 0.25


class Probe(Struct, frozen=True):
    """Token ids, and the logprob that the trainer's model gives each one after the first.

    Each may be a list, an array or a tensor. A version fails if the engine's logprobs differ from these by
    more than `tolerance` on average.
    """

    token_ids: Sequence[int]
    logprobs: Sequence[float]
    tolerance: float = DEFAULT_TOLERANCE

    def __post_init__(self) -> None:
        structs.force_setattr(self, "token_ids", tuple(map(operator.index, _listed(self.token_ids))))
        structs.force_setattr(self, "logprobs", tuple(map(float, _listed(self.logprobs))))
        structs.force_setattr(self, "tolerance", float(self.tolerance))
        if not 2 <= len(self.token_ids) <= MAX_PROBE_TOKENS or min(self.token_ids) < 0:
            raise ValueError(f"A probe has 2 to {MAX_PROBE_TOKENS} token ids, none of them negative.")
        if len(self.logprobs) != len(self.token_ids) - 1:
            raise ValueError(
                f"A probe has a logprob for each token after the first, so {len(self.token_ids) - 1} for "
                f"these tokens, but it was given {len(self.logprobs)}."
            )
        if not all(map(math.isfinite, (*self.logprobs, self.tolerance))) or self.tolerance <= 0:
            raise ValueError("A probe's logprobs must be finite, and its tolerance finite and above 0.")

    def judge(self, observed: Sequence[float]) -> str | None:
        """Returns what is wrong with an engine's logprobs for these tokens, or None."""
        gaps = [abs(seen - expected) for seen, expected in zip(observed, self.logprobs, strict=True)]
        mean = sum(gaps) / len(gaps)
        if mean <= self.tolerance:
            return None
        return f"Its logprobs are {mean:.3g} from the probe's on average, and {self.tolerance:g} is allowed."


def _listed(values: Any) -> Iterable[Any]:
    listed: Iterable[Any] = values.tolist() if hasattr(values, "tolist") else values
    return listed
