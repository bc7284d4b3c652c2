"""An adapter's tensors, under the names that the base model gives its modules."""

import math
import mmap
import pickle
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet.common.errors import AdapterError
from lorakeet.models.families import canonical_name
from lorakeet.models.weights import slice_tensor

_WRAPPING = re.compile(r"^base_model\.model\.|\.default(?=\.|$)")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


@dataclass(eq=False, slots=True)
class LazyTensor:
    """A tensor that has not been read yet. Checking and sizing an adapter read none."""

    name: str
    """Its key in the file, for error messages."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    location: tuple[Path, int] | None = None
    """The file and the offset of its bytes, if they are contiguous there."""

    def map(self, shape: tuple[int, ...], change: Callable[[Tensor], Tensor]) -> "LazyTensor":
        return LazyTensor(self.name, shape, self.dtype, lambda: change(self.load()))

    def slice(self, rows: range, columns: range) -> "LazyTensor":
        shape = len(rows), len(columns)
        if shape == self.shape:
            return self
        part = self.map(shape, lambda values: slice_tensor(values, rows, columns))
        if self.location and shape[1] == self.shape[1]:
            part.location = self.location[0], self.location[1] + rows.start * shape[1] * self.dtype.itemsize
        return part

    def transposed(self) -> "LazyTensor":
        return self.map(self.shape[::-1], torch.t)


Tensors = dict[str, LazyTensor]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _read_safetensors(path: Path) -> list[LazyTensor]:
    """safetensors validates the file. We parse the header: its tensors would double a load's time."""
    safe_open(path, "np")
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    first = 8 + int.from_bytes(data[:8], "little")
    header = msgspec.json.decode(data[8:first])
    header.pop("__metadata__", None)

    def mapped(shape: tuple[int, ...], dtype: torch.dtype, offset: int) -> Tensor:
        return torch.frombuffer(data, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)

    tensors = []
    for name, entry in msgspec.convert(header, dict[str, _Entry]).items():
        if (dtype := _DTYPES.get(entry.dtype)) is None:
            raise _not_floating(name, entry.dtype)
        offset = first + entry.data_offsets[0]
        tensors.append(
            LazyTensor(name, entry.shape, dtype, partial(mapped, entry.shape, dtype, offset), (path, offset))
        )
    return tensors


def _read_pickle(path: Path) -> list[LazyTensor]:
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(saved, dict) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise AdapterError(f"{path.name} is not a mapping of names to tensors")
    for name, tensor in saved.items():
        if tensor.dtype not in _DTYPES.values():
            raise _not_floating(name, tensor.dtype)
    return [
        LazyTensor(str(name), tuple(tensor.shape), tensor.dtype, tensor.detach)
        for name, tensor in saved.items()
    ]


def _not_floating(name: str, dtype: object) -> AdapterError:
    return AdapterError(f"{name} is {dtype}, but adapters must be float32, float16 or bfloat16")


def read_tensors(folder: Path) -> Tensors:
    path = folder / "adapter_model.safetensors"
    if not path.exists():
        path = path.with_suffix(".bin")
    try:
        saved = _read_pickle(path) if path.suffix == ".bin" else _read_safetensors(path)
    except pickle.UnpicklingError as error:
        raise AdapterError(f"{path.name} holds more than tensors. Save it as safetensors") from error
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        raise AdapterError(f"{path.name} cannot be read. Was it cut short? ({error})") from error
    if not saved:
        raise AdapterError(f"{path.name} holds no tensor, so it would answer as the base model does")
    tensors: Tensors = {}
    for tensor in saved:
        tensor.name = _WRAPPING.sub("", tensor.name)
        if tensors.setdefault(canonical_name(tensor.name), tensor) is not tensor:
            raise AdapterError(f"{path.name} holds {tensor.name} twice, under different spellings")
    # With a resized vocabulary, PEFT saves a replaced table twice, and beside it the one that it replaces.
    for name in [name for name in tensors if ".modules_to_save." in name]:
        tensors.setdefault(name.replace(".modules_to_save.", "."), tensors.pop(name))
    for name in [name for name in tensors if ".original_module." in name]:
        if name.replace(".original_module.", ".") in tensors:
            del tensors[name]
    return tensors


def pop_tensor(tensors: Tensors, shape: tuple[int, ...], *names: str) -> LazyTensor | None:
    """Removes and returns the first of `names` that is present. It must have `shape`."""
    found = next((tensors.pop(name) for name in names if name in tensors), None)
    if found and found.shape != shape:
        raise AdapterError(
            f"{found.name} is {list(found.shape)}, but {list(shape)} would fit the base model. "
            "Was it trained on another model?"
        )
    return found
