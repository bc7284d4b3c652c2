"""Merges a user's `podTemplate` into the operator's, much like a strategic merge patch."""

from typing import Any

from lorakeet.common.errors import LorakeetError

MAX_DEPTH = 32


class InvalidSpecError(LorakeetError):
    """The resource passed the CRD's schema, but no pod can be made from it."""


def check_depth(override: Any, path: str, depth_left: int = MAX_DEPTH) -> None:
    """Limits nesting in the schemaless parts of a resource, where the API server accepts any depth."""
    if depth_left < 0:
        raise InvalidSpecError(f"{path} is nested more than {MAX_DEPTH} deep")
    if isinstance(override, dict | list):
        for inner in override.values() if isinstance(override, dict) else override:
            check_depth(inner, path, depth_left - 1)


def merge(base: Any, override: Any, path: str) -> Any:
    """Maps merge by key, and lists of named items by name. Null removes a key. Anything else is replaced."""
    if isinstance(base, dict):
        if not isinstance(override, dict):
            raise InvalidSpecError(f"{path} must be a map")
        merged = dict(base)
        for key, value in override.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(base.get(key), value, f"{path}.{key}")
        return merged
    if isinstance(base, list) and not isinstance(override, list):
        raise InvalidSpecError(f"{path} must be a list")
    field = path.rpartition(".")[2]
    # One volume may be mounted twice, so a mount's identity is its path.
    key = "mountPath" if field == "volumeMounts" else "name"
    if not (base and isinstance(base, list) and isinstance(base[0], dict) and key in base[0]):
        return override
    items = {item[key]: item for item in base}
    for item in override:
        if not (isinstance(item, dict) and isinstance(name := item.get(key), str)):
            raise InvalidSpecError(f"each item of {path} must be a map with a {key}")
        # A variable or a volume is replaced whole, since merging two could give it two sources.
        whole = field in ("env", "volumes")
        items[name] = item if whole else merge(items.get(name), item, f"{path}[{name}]")
    return list(items.values())
