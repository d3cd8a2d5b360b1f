"""What the agent and the plugin say to each other. This module is imported inside the stock vLLM image."""

from msgspec import Struct

ENGINE_PORT = 8001
IDENTITY_HEADER = "x-fleet-engine"
IDENTITY_PATH = "/fleet/identity"
EXIT_PATH = "/fleet/exit"
WRONG_ENGINE = 410
"""The status of a call that was meant for an engine process that has since been replaced."""

FAILURE_FILE_VARIABLE = "ROLLOUT_FLEET_FAILURE_FILE"

HEAD = "lm_head.weight"

BASE_DIGEST = "base"
"""Stands for the weights of `spec.model`, which only the engine can read."""


class Layout(Struct, frozen=True):
    """The checkpoint that an engine expects, and what the engine can do."""

    shapes: dict[str, tuple[int, ...]]
    required: frozenset[str]
    """The tensors that vLLM's loader reads. It skips the others."""
    floating: frozenset[str] = frozenset()
    """The tensors that hold floating-point values, which may come in any such dtype."""
    tied_head: bool = False
    unprovable: str | None = None
    """Why this engine's weights cannot be swapped, if they cannot."""
    in_place: bool = False
    """Whether a swap can be prepared while serving, and then write only what changes."""
    dtypes: dict[str, str] = {}
    """What the engine casts a tensor to, for each one that it uses as loaded."""
    slots: int = 0
    """The most requests that it decodes at once."""


class RankReply(Struct, frozen=True):
    """One rank's answer. Errors are values, since an exception puts a rank's later replies out of step."""

    call_id: str
    holds: str | None = None
    """The digest of the weights that this rank has proven."""
    layout: Layout | None = None
    preparing: bool = False
    unchecked: str | None = None
    """Why the parameters could not be compared."""
    in_place: bool = False
    """The load wrote only the changed elements."""
    mismatch: str | None = None
    """The call ran through, but the parameters are not what they should be."""
    error: str | None = None
    """The call broke off, and the model may be unusable."""
