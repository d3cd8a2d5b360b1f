"""Merges a user's `podTemplate` over the generated one."""

from typing import Any


def merge(base: Any, override: Any, field: str = "") -> Any:
    """Returns `base` with `override` laid over it. `field` is the key under which both were found.

    Maps merge by key, and lists of named items by name. Anything else is replaced, and None removes a key.
    """
    if isinstance(override, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in override.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(merged.get(key), value, key)
        return merged

    key = "mountPath" if field == "volumeMounts" else "name"
    if not (_is_list_keyed_by(base, key) and _is_list_keyed_by(override, key)):
        return override
    items = {item[key]: item for item in base}
    for item in override:
        if field in ("volumes", "env"):
            # A volume has one source and a variable one value, so a mix of two would be invalid.
            items[item[key]] = item
        else:
            items[item[key]] = merge(items.get(item[key]), item)
    return list(items.values())


def _is_list_keyed_by(items: Any, key: str) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str) for item in items
    )
