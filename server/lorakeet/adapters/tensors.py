"""An adapter's tensors, under the names that the base model gives its modules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from lorakeet.adapters.names import strip_wrappers
from lorakeet.common.errors import AdapterError
from lorakeet.models.families import canonical_name
from lorakeet.models.tensor_file import StoredTensor, TensorFile, TensorFileError
from lorakeet.models.weights import slice_tensor

MAX_KEY_LENGTH = 1000
FLOAT_DTYPES = frozenset([torch.bfloat16, torch.float16, torch.float32, torch.float64])


@dataclass(eq=False, slots=True)
class LazyTensor:
    """A tensor that has not been read yet. It keeps no file open."""

    name: str
    """Its key in the file, without wrappers' names. For error messages, and for matching the config."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    location: tuple[TensorFile, StoredTensor] | None = None
    """Where it lies in a file, unless it is computed from other tensors."""

    @classmethod
    def stored(cls, name: str, file: TensorFile, stored: StoredTensor) -> "LazyTensor":
        return cls(name, stored.shape, stored.dtype, partial(_read, file, stored), (file, stored))

    def map(self, shape: tuple[int, ...], change: Callable[[Tensor], Tensor]) -> "LazyTensor":
        return LazyTensor(self.name, shape, self.dtype, lambda: change(self.load()))

    def rows(self, rows: range) -> "LazyTensor":
        """Loading the result reads only these rows from the file."""
        if len(rows) == self.shape[0]:
            return self
        if self.location:
            file, stored = self.location
            return LazyTensor.stored(self.name, file, stored.rows(rows))
        return self.map((len(rows), *self.shape[1:]), lambda values: slice_tensor(values, rows))

    def slice(self, rows: range, columns: range) -> "LazyTensor":
        part = self.rows(rows)
        if len(columns) == self.shape[1]:
            return part
        return part.map((len(rows), len(columns)), lambda values: values[:, columns.start : columns.stop])

    def transposed(self) -> "LazyTensor":
        return self.map(self.shape[::-1], torch.t)

    def is_zero(self) -> bool:
        """Reads only the first row, unless that is zero."""
        return not (self.rows(range(1)).load().any() or self.load().any())


Tensors = dict[str, LazyTensor]
"""By canonical name. Matching pops each tensor that it uses, so what remains is what does not fit."""


class LoadCache:
    """Keeps the last few tensors loaded, for those that are packed in several pieces. It is thread-safe."""

    def __init__(self) -> None:
        # Tensors are packed in order by a few threads, so only a few are in use at a time.
        self._load: Callable[[LazyTensor], Tensor] = lru_cache(maxsize=8)(lambda tensor: tensor.load())

    def cached(self, tensor: LazyTensor) -> LazyTensor:
        return LazyTensor(tensor.name, tensor.shape, tensor.dtype, partial(self._load, tensor))


def _read(file: TensorFile, stored: StoredTensor) -> Tensor:
    try:
        return file.read(stored)
    except TensorFileError as error:
        raise AdapterError(str(error)) from error


def read_tensors(folder: Path) -> Tensors:
    path = folder / "adapter_model.safetensors"
    if not path.exists() and path.with_suffix(".bin").exists():
        path = path.with_suffix(".bin")
    try:
        saved = _list_tensors(TensorFile(path))
    except TensorFileError as error:
        raise AdapterError(str(error)) from error
    if not saved:
        raise AdapterError(f"{path.name} holds no tensor, so it would answer as the base model does")
    tensors: Tensors = {}
    for tensor in saved:
        if len(tensor.name) > MAX_KEY_LENGTH:
            raise AdapterError(f"{path.name} has a key of more than {MAX_KEY_LENGTH:,} characters")
        key, tensor.name = tensor.name, strip_wrappers(tensor.name)
        if tensors.setdefault(canonical_name(tensor.name), tensor) is not tensor:
            raise AdapterError(f"{path.name} holds {tensor.name} twice, once as {key}")
    # PEFT may save a module of `modules_to_save` three times: under its own name, as the trained copy,
    # and as the original that the copy replaces.
    for name in [name for name in tensors if ".modules_to_save." in name]:
        tensor = tensors.pop(name)
        tensor.name = tensor.name.replace(".modules_to_save.", ".")
        tensors.setdefault(name.replace(".modules_to_save.", "."), tensor)
    for name in [name for name in tensors if ".original_module." in name]:
        if name.replace(".original_module.", ".") in tensors:
            del tensors[name]
    return tensors


def _list_tensors(file: TensorFile) -> list[LazyTensor]:
    if file.is_seekable():
        return [LazyTensor.stored(name, file, stored) for name, stored in file.index().items()]
    return [
        LazyTensor(name, tuple(tensor.shape), tensor.dtype, tensor.detach)
        for name, tensor in file.unpickle("cpu").items()
    ]


def pop_tensor(tensors: Tensors, shape: tuple[int, ...], *names: str) -> LazyTensor | None:
    """Removes and returns the first of `names` that is present. It must have `shape`."""
    found = next((tensors.pop(name) for name in names if name in tensors), None)
    if found and found.shape != shape:
        raise AdapterError(f"{found.name} is {list(found.shape)}, but the base model needs {list(shape)}")
    return found
