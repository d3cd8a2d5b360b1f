"""How a LoRA adapter is stored as a version: three tensors for each module that it changes.

They are the matrices A and B, and the scale. Storing the scale as a tensor means that the version's digest
covers everything that the adapter does.
"""

from collections.abc import Collection

A = ".lora_A.weight"
B = ".lora_B.weight"
SCALE = ".lora_scale"

ADAPTER_ID = 1
"""vLLM's id for the one adapter that the policy's requests use. A swap changes the tensors under this id."""
NO_ADAPTER_SALT = "no-adapter-"
"""A request whose cache salt starts with this runs without the adapter. Only the agent sets a salt."""


def is_adapter(names: Collection[str]) -> bool:
    """Returns whether tensors with these names are an adapter, and not a whole model."""
    return any(name.endswith(SCALE) for name in names)


def modules_of(names: Collection[str]) -> list[str]:
    """Returns the sorted names of the modules that an adapter with these tensors changes."""
    return sorted(name.removesuffix(A) for name in names if name.endswith(A))
