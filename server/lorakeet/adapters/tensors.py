"""An adapter's tensors, under the names that the base model gives its modules."""

import pickle
import re
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet.common.errors import AdapterError

_LFS_POINTER = b"version https://git-lfs"
_WRAPPING = re.compile(r"^(base_model\.model\.)|\.default(?=\.weight$|\.bias$|$)")


_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    """The library checks the file. Its own tensors take 35 microseconds each, a third of a whole load."""
    checked = safe_open(path, "pt")
    data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    origin = 8 + int.from_bytes(data[:8].numpy().data, "little")
    header = msgspec.json.decode(data[8:origin].numpy().data)
    header.pop("__metadata__", None)
    views = {name: data[: len(data) // 4 * 4].view(dtype) for name, dtype in _DTYPES.items()}
    tensors = {}
    for name, entry in header.items():
        view, shape, (start, end) = views.get(entry["dtype"]), entry["shape"], entry["data_offsets"]
        if view is not None and len(shape) == 2 and not ((origin + start) % 4 or (origin + end) % 4):
            tensors[name] = view.as_strided(shape, (shape[1], 1), (origin + start) // view.itemsize)
        else:
            tensors[name] = checked.get_tensor(name)
    return tensors


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors are mapped from the file, so their shapes cost no reading of their values."""
    path = folder / "adapter_model.safetensors"
    if not path.exists():
        path = path.with_suffix(".bin")
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise AdapterError(f"{path.name} is a Git LFS pointer, not the weights. Run `git lfs pull`")
        if path.suffix == ".bin":
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        else:
            saved = _map_safetensors(path)
    except pickle.UnpicklingError as error:
        raise AdapterError(f"{path.name} holds more than tensors. Save it as safetensors") from error
    except (OSError, SafetensorError, RuntimeError) as error:
        raise AdapterError(f"{path.name} cannot be read. Was it cut short? ({error})") from error
    if not isinstance(saved, dict) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise AdapterError(f"{path.name} is not a mapping of names to tensors")
    if not saved:
        raise AdapterError(f"{path.name} holds no tensor, so it would answer as the base model does")
    tensors: dict[str, Tensor] = {}
    for key, tensor in saved.items():
        if tensors.setdefault(name := _WRAPPING.sub("", str(key)), tensor) is not tensor:
            raise AdapterError(f"{path.name} holds {name} twice, under different spellings")
    return tensors
