"""Detects Git LFS pointers: the small text files that a clone without LFS has in place of large files."""

from collections.abc import Iterable
from pathlib import Path

from lorakeet.common.errors import LorakeetError
from lorakeet.storage.listing import File

_START = b"version https://git-lfs"
_MAX_BYTES = 1024


def reject_lfs_pointers(folder: Path, files: Iterable[File], source: str, error: type[LorakeetError]) -> None:
    for file in files:
        if file.size < _MAX_BYTES and (folder / file.name).read_bytes().startswith(_START):
            raise error(f"{file.name} in {source} is a Git LFS pointer, not the file. Run `git lfs pull`")
