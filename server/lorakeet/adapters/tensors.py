"""An adapter's tensors, under the names that the base model gives its modules."""

import pickle
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lorakeet.common.errors import AdapterError

_LFS_POINTER = b"version https://git-lfs"
_WRAPPING = re.compile(r"^(base_model\.model\.)|\.default(?=\.weight$|\.bias$|$)")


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
            saved = load_file(path)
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
