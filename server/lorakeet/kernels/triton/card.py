"""What the kernels need to know about the card that they run on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from lorakeet.kernels.triton.shapes import DEFAULTS, Shape


@dataclass(frozen=True)
class Card:
    architecture: int
    multiprocessors: int
    shapes: dict[str, Shape]

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(0, 1, dict(DEFAULTS))
        properties = torch.cuda.get_device_properties(device)
        return cls(properties.major * 10 + properties.minor, properties.multi_processor_count, dict(DEFAULTS))

    @cached_property
    def chaining(self) -> dict[str, bool]:
        return {"CHAINED": True, "launch_pdl": True} if self.architecture >= 90 else {"CHAINED": False}

    def shape(self, name: str) -> Shape:
        return self.shapes[name]
