"""Reads the text files of a model or adapter folder, with or without a byte order mark."""

import codecs
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def read_existing(folder: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """The contents of those files that exist, by name."""
    paths = {name: folder / name for name in names}
    return {
        name: path.read_bytes().removeprefix(codecs.BOM_UTF8) for name, path in paths.items() if path.exists()
    }


def parse_json(files: dict[str, bytes], name: str, kind: type[T]) -> T:
    """A missing file is an empty object. Raises ValueError, with the file's name."""
    try:
        return msgspec.json.decode(files.get(name, b"{}"), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"{name}: {error}") from None
