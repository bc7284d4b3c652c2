"""Checks an adapter against its base model. Every tensor is either used or the reason for a refusal."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lorakeet.adapters.config import LoraConfig, read_config
from lorakeet.adapters.tensors import read_tensors
from lorakeet.common.errors import AdapterError
from lorakeet.models.layout import Layout, Part


@dataclass(frozen=True)
class Factors:
    """A module's weight gains scale * b @ a."""

    a: Tensor
    b: Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    modules: dict[str, Factors]

    @property
    def rank(self) -> int:
        return max(len(factors.a) for factors in self.modules.values())


def read_adapter(folder: Path, layout: Layout) -> Adapter:
    config, tensors = read_config(folder), read_tensors(folder)
    modules = {}
    for part in layout.parts:
        if factors := _take_factors(tensors, part, config):
            modules[part.module] = factors
    if tensors:
        raise AdapterError(
            f"{min(tensors)} matches nothing that can be adapted in the base model"
            + (f", nor do {len(tensors) - 1} more tensors" if len(tensors) > 1 else "")
            + ". Was the adapter trained on another model?"
        )
    return Adapter(modules)


def _take_factors(tensors: dict[str, Tensor], part: Part, config: LoraConfig) -> Factors | None:
    name, (outputs, inputs) = part.module, part.shape
    a, b = (tensors.pop(f"{name}.lora_{letter}.weight", None) for letter in "AB")
    if a is None and b is None:
        return None
    if a is None or b is None:
        raise AdapterError(f"{name} has {'lora_B but no lora_A' if a is None else 'lora_A but no lora_B'}")
    if a.ndim != 2 or b.ndim != 2 or not (a.is_floating_point() and b.is_floating_point()):
        raise AdapterError(f"{name}: lora_A and lora_B must be matrices of floating-point numbers")
    for side, found, wanted in ("inputs", a.shape[1], inputs), ("outputs", len(b), outputs):
        if found != wanted:
            raise AdapterError(
                f"{name} has {found} {side}, but the base model has {wanted}. Was it trained on another model?"
            )
    if not len(a) == b.shape[1] == config.rank(name):
        raise AdapterError(
            f"{name} has rank {len(a)} in lora_A and {b.shape[1]} in lora_B, "
            f"but adapter_config.json gives it r={config.rank(name)}"
        )
    return Factors(a, b, config.scale(name))
