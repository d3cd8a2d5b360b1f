"""Looks at the first logits that new weights give, since finite weights can still overflow.

It looks at whatever the engine decodes next, so it needs no free slot and adds no step to a busy engine.
"""

from collections.abc import Callable
from typing import Any

import torch

_METHODS = ("compute_logits", "compute_logits_local")
"""vLLM's model runners call one of these in each step, outside any CUDA graph."""


class LogitsWatch:
    """Wraps a model's methods for logits, and remembers the first result after each `reset`."""

    def __init__(self, model: Any) -> None:
        self._peaks: torch.Tensor | None = None
        """The highest logit of each row. It stays on the device, so that the step does not wait for it."""
        for name in _METHODS:
            if hasattr(model, name):
                setattr(model, name, self._watched(getattr(model, name)))

    def reset(self) -> None:
        self._peaks = None

    def are_finite(self) -> bool | None:
        """Returns whether those logits were finite, or None if this rank has computed none yet.

        Minus infinity is allowed, since models use it to rule a token out.
        """
        return None if self._peaks is None else bool((self._peaks < torch.inf).all())

    def _watched(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        def compute_and_watch(*args: Any, **kwargs: Any) -> Any:
            logits = compute(*args, **kwargs)
            if self._peaks is None and logits is not None and logits.numel():
                self._peaks = logits.amax(dim=-1)
            return logits

        return compute_and_watch
