"""Looks below a source's folder: for the adapter that a user meant, and for those that a pattern names."""

import posixpath
from collections import deque
from contextlib import suppress
from fnmatch import fnmatchcase

from lorakeet.common import sources
from lorakeet.storage import listing
from lorakeet.storage.errors import SourceDeniedError, SourceNotFoundError
from lorakeet.storage.origins.opening import open_origin
from lorakeet.storage.origins.origin import Origin
from lorakeet.storage.paths import StoragePaths
from lorakeet.storage.transfer import Transfer

MAX_SEARCHED_FOLDERS = 24
MAX_SEARCH_DEPTH = 3
"""verl saves to `global_step_N/actor/lora_adapter`."""


async def find_adapters(transfer: Transfer, origin: Origin, folders: list[str]) -> list[str]:
    """The paths of the adapters that a bounded, depth-first search finds in or below `folders`."""

    def visible(names: list[str]) -> list[str]:
        """The highest numbers first, since the latest step is the likeliest choice."""
        return [name for name in reversed(listing.natural_order(names)) if not name.startswith(".")]

    queue, found = deque(visible(folders)), []
    for _ in range(MAX_SEARCHED_FOLDERS):
        if not queue:
            break
        path = queue.popleft()
        with suppress(SourceDeniedError, SourceNotFoundError):
            contents = await transfer.list_folder(origin, path)
            if listing.has_adapter(contents):
                found.append(path)
            elif path.count("/") + 1 < MAX_SEARCH_DEPTH:
                queue.extendleft(reversed([posixpath.join(path, name) for name in visible(contents.folders)]))
    return found


def is_pattern(source: str) -> bool:
    return "*" in posixpath.basename(source.strip().rstrip("/"))


async def expand_pattern(transfer: Transfer, storage_paths: StoragePaths, source: str) -> dict[str, str]:
    """For a source whose last segment has `*`, the source of each folder that it matches, by folder name."""
    parent, pattern = posixpath.split(source.strip().rstrip("/"))
    origin = open_origin(parent := parent or ".", storage_paths, {})
    found = await transfer.with_retries(lambda: transfer.list_folder(origin))
    matches = [name for name in listing.natural_order(found.folders) if fnmatchcase(name, pattern)]
    if not matches:
        raise SourceNotFoundError(f"{parent}: {listing.describe_missing(f'folder like {pattern}', found)}")
    return {name: sources.join(parent, name) for name in matches}
