"""Merges a user's `podTemplate` over the generated one."""

from typing import Any


def merge(base: Any, override: Any, field: str = "") -> Any:
    """Maps merge by key and lists of named items by name. Anything else is replaced, and null removes."""
    if isinstance(override, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in override.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(merged.get(key), value, key)
        return merged

    key = "mountPath" if field == "volumeMounts" else "name"
    if not (_all_have(base, key) and _all_have(override, key)):
        return override
    items = {item[key]: item for item in base}
    for item in override:
        # A volume has one source and a variable one value, so mixing two would be invalid.
        whole = field in ("volumes", "env")
        items[item[key]] = item if whole else merge(items.get(item[key]), item)
    return list(items.values())


def _all_have(items: Any, key: str) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str) for item in items
    )
