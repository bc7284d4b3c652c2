"""Reads the text files of a model or adapter folder, with or without a byte order mark."""

import codecs
import json
import os
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")


def read_existing(folder: Path, names: tuple[str, ...]) -> dict[str, bytes]:
    """The contents of those files that exist, by name."""
    # Most adapters have few of them, and pathlib takes several times as long to find that out.
    existing = [name for name in names if os.access(f"{folder}/{name}", os.F_OK)]
    return {name: (folder / name).read_bytes().removeprefix(codecs.BOM_UTF8) for name in existing}


def parse_json(files: dict[str, bytes], name: str, kind: type[T]) -> T:
    """A missing file is an empty object. Raises ValueError, with the file's name."""
    data = files.get(name, b"{}")
    try:
        # Python writes `"model_max_length": Infinity`, which is not JSON, and reads it back.
        if name.endswith("config.json") and (b"Infinity" in data or b"NaN" in data):
            return msgspec.convert(json.loads(data), kind)
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name}: {error}") from None
