"""Laying a user's pod template over ours."""

from typing import Any

from lorakeet.common.errors import LorakeetError

MAX_DEPTH = 32


class InvalidSpecError(LorakeetError):
    """The resource passed the CRD's schema, but no pod can be made from it."""


def check_depth(theirs: Any, path: str, room: int = MAX_DEPTH) -> None:
    """For the parts of a resource that have no schema, where the API server takes any nesting."""
    if room < 0:
        raise InvalidSpecError(f"{path} is nested more than {MAX_DEPTH} deep")
    if isinstance(theirs, dict | list):
        for inner in theirs.values() if isinstance(theirs, dict) else theirs:
            check_depth(inner, path, room - 1)


def merge(ours: Any, theirs: Any, path: str) -> Any:
    """Maps merge by key, and lists of named items by name. Null removes a key. Anything else is replaced."""
    if isinstance(ours, dict):
        if not isinstance(theirs, dict):
            raise InvalidSpecError(f"{path} must be a map")
        merged = dict(ours)
        for key, value in theirs.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(ours.get(key), value, f"{path}.{key}")
        return merged
    if isinstance(ours, list) and not isinstance(theirs, list):
        raise InvalidSpecError(f"{path} must be a list")
    field = path.rpartition(".")[2]
    # One volume may be mounted twice, so a mount's identity is its path.
    key = "mountPath" if field == "volumeMounts" else "name"
    if not (ours and isinstance(ours, list) and isinstance(ours[0], dict) and key in ours[0]):
        return theirs
    items = {item[key]: item for item in ours}
    for item in theirs:
        if not (isinstance(item, dict) and isinstance(name := item.get(key), str)):
            raise InvalidSpecError(f"each item of {path} must be a map with a {key}")
        # A variable has one value and a volume one source: theirs stands in place of ours.
        whole = field in ("env", "volumes")
        items[name] = item if whole else merge(items.get(name), item, f"{path}[{name}]")
    return list(items.values())
