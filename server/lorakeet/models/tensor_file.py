"""Reads tensors from a safetensors or `torch.save` file that may change while the server runs.

Nothing here maps a file. Touching a mapped page of a file that was truncated, as `cp` does to its target,
kills the process with SIGBUS. A read merely comes back short.
"""

import math
import os
import pickle
import weakref
import zipfile
from pathlib import Path
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from lorakeet.common.errors import LorakeetError

MAX_HEADER_BYTES = 100_000_000
"""The safetensors format's own limit."""

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


class TensorFileError(LorakeetError):
    """The file is damaged, or is no longer the one that was opened. The message starts with its name."""


class StoredTensor(msgspec.Struct, frozen=True, gc=False):
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    """In bytes, from the start of the file."""
    strides: tuple[int, ...] | None = None
    """In elements. None if the tensor is contiguous."""

    def rows(self, rows: range) -> "StoredTensor":
        stride = self.strides[0] if self.strides else math.prod(self.shape[1:])
        offset = self.offset + rows.start * stride * self.dtype.itemsize
        return StoredTensor((len(rows), *self.shape[1:]), self.dtype, offset, self.strides)


_Size = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


class TensorFile:
    """Every read checks that the file still has the size and modification time that it had at first."""

    def __init__(self, path: Path, *, keep_open: bool = False) -> None:
        """With `keep_open`, reads survive the file's deletion. Without it, nothing is held between reads."""
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY) if keep_open else None
            status = path.stat() if self._descriptor is None else os.fstat(self._descriptor)
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from error
        self._size, self._modified = status.st_size, status.st_mtime_ns
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)

    def index(self) -> dict[str, StoredTensor]:
        """Where each tensor lies. No tensor is read."""
        return self._pickle_index() if self.path.suffix == ".bin" else self._safetensors_index()

    def read(self, stored: StoredTensor) -> Tensor:
        if stored.strides is None:
            flat = torch.empty(math.prod(stored.shape), dtype=stored.dtype)
        else:
            last = sum((size - 1) * step for size, step in zip(stored.shape, stored.strides, strict=True))
            flat = torch.empty(last + 1, dtype=stored.dtype)
        self.read_into(stored.offset, flat.view(torch.uint8).numpy().data)
        return flat.as_strided(stored.shape, stored.strides) if stored.strides else flat.view(stored.shape)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            descriptor = os.open(self.path, os.O_RDONLY) if self._descriptor is None else self._descriptor
            try:
                while buffer and (count := os.preadv(descriptor, [buffer], offset)):
                    buffer, offset = buffer[count:], offset + count
                status = os.fstat(descriptor)
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from error
        if (status.st_size, status.st_mtime_ns) != (self._size, self._modified):
            raise self._error("was modified after the server opened it")
        if buffer:
            raise self._error(f"is cut short: it ends after {self._size:,} bytes")

    def is_seekable(self) -> bool:
        """False for a `.bin` file that is compressed or older than torch 1.6: only `unpickle` reads those."""
        if self.path.suffix != ".bin":
            return True
        try:
            with zipfile.ZipFile(self.path) as archive:
                return all(record.compress_type == zipfile.ZIP_STORED for record in archive.infolist())
        except (zipfile.BadZipFile, OSError):
            return False

    def unpickle(self, device: str) -> dict[str, Tensor]:
        try:
            saved = torch.load(self.path, map_location=device, weights_only=True)
        except pickle.UnpicklingError as error:
            raise self._error(
                "is not a torch file, or holds more than tensors. Save it as safetensors"
            ) from error
        except Exception as error:  # The unpickler raises whatever the bytes lead it to.
            raise self._error(f"is not a whole torch file: {error}") from error
        if not isinstance(saved, dict) or not all(isinstance(value, Tensor) for value in saved.values()):
            raise self._error("is not a mapping of names to tensors")
        return {str(name): tensor.detach() for name, tensor in saved.items()}

    def _pickle_index(self) -> dict[str, StoredTensor]:
        index = {}
        for name, tensor in self.unpickle("meta").items():
            # Loading to the meta device notes where each storage lies: see torch's serialization notes.
            dense = tensor.layout == torch.strided
            start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if dense else None
            if start is None or tensor.nbytes > self._size:
                raise self._error(f"holds the shape of {name}, but not its values")
            offset = start + int(tensor.storage_offset()) * tensor.element_size()
            strides = None if tensor.is_contiguous() else tensor.stride()
            index[name] = StoredTensor(tuple(tensor.shape), tensor.dtype, offset, strides)
        return index

    def _safetensors_index(self) -> dict[str, StoredTensor]:
        self.read_into(0, memoryview(start := bytearray(9)))
        header_bytes = int.from_bytes(start[:8], "little")
        if header_bytes > MAX_HEADER_BYTES or start[8:] != b"{":
            raise self._error(f"is not a safetensors file: it starts with {bytes(start)!r}")
        self.read_into(8, memoryview(header := bytearray(header_bytes)))
        try:
            fields = msgspec.json.decode(header)
            fields.pop("__metadata__", None)
            entries = msgspec.convert(fields, dict[str, _HeaderEntry])
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise self._error(f"has a damaged header: {error}") from error
        index, first = {}, 8 + header_bytes
        for name, entry in entries.items():
            if (dtype := _DTYPES.get(entry.dtype)) is None:
                raise self._error(f"holds {name} as {entry.dtype}, which cannot be read")
            begin, end = entry.data_offsets
            if end - begin != math.prod(entry.shape) * dtype.itemsize:
                raise self._error(f"has a damaged header: the offsets of {name} do not fit its shape")
            index[name] = StoredTensor(entry.shape, dtype, first + begin)
        data_bytes = max((entry.data_offsets[1] for entry in entries.values()), default=0)
        if (expected := first + data_bytes) != self._size:
            problem = "is cut short" if self._size < expected else "is too long"
            raise self._error(f"{problem}: it has {self._size:,} bytes, and its header lists {expected:,}")
        return index

    def _error(self, problem: str) -> TensorFileError:
        return TensorFileError(f"{self.path.name} {problem}")
