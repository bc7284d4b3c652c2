"""Where a model's tensors come from."""

import json
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakeet.common.errors import ModelError


class Weights(Protocol):
    def read(self, name: str, shape: tuple[int, ...], share: tuple[slice, ...], into: Tensor) -> None:
        """Fills `into` with a share of the tensor, which must have that shape as a whole."""


class Checkpoint:
    """Safetensors files. They are mapped, so a rank reads only the pages of its own share."""

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        try:
            names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else None
            files = [safe_open(folder / name, "pt") for name in set(names or ["model.safetensors"])]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise ModelError(f"the model's safetensors weights cannot be read: {error}") from error
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def read(self, name: str, shape: tuple[int, ...], share: tuple[slice, ...], into: Tensor) -> None:
        if name not in self._files:
            raise ModelError(f"the model's weights have no {name}, which its config.json calls for")
        tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(
                f"the model's {name} is {list(tensor.shape)}, but its config.json calls for {list(shape)}"
            )
        into.copy_(tensor[share])


class RandomWeights:
    """For benchmarks. Scaled so that activations stay of order one, as in a trained model."""

    def read(self, name: str, shape: tuple[int, ...], share: tuple[slice, ...], into: Tensor) -> None:
        if len(shape) == 1:
            into.normal_(0 if name.endswith("bias") else 1, 0.1)
        else:
            into.normal_(0, shape[-1] ** -0.5)
