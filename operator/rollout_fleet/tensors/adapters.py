"""A LoRA adapter as a version: three tensors for each module that it changes.

The scale is one of them, so that the digest of the tensors names all that the adapter does.
"""

from collections.abc import Collection

A, B, SCALE = ".lora_A.weight", ".lora_B.weight", ".lora_scale"
ADAPTER_ID = 1
"""In vLLM, of the one adapter that the policy's requests run under. A swap changes what it holds."""
NO_ADAPTER_SALT = "no-adapter-"
"""A request whose cache salt starts with this runs without the adapter. Only the agent sets a salt."""


def is_adapter(names: Collection[str]) -> bool:
    return any(name.endswith(SCALE) for name in names)


def modules_of(names: Collection[str]) -> list[str]:
    return sorted(name.removesuffix(A) for name in names if name.endswith(A))
