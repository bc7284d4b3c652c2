"""Folders of made-up bytes, for code that moves an adapter's files and never reads them."""

import random
from pathlib import Path

WEIGHTS = "adapter_model.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 1000\n" % (b"0" * 64)


def adapter_bytes(seed=0, size=1000):
    return {"adapter_config.json": b"{}", WEIGHTS: random.Random(seed).randbytes(size)}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return str(folder)


def read(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def left_in(store):
    """Whatever lies in the store's slot, whole or not."""
    return sorted(folder.name for folder in store.disk.folder("").glob("*/"))
