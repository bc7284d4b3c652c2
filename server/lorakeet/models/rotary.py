"""The table of rotary angles."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorakeet.common.errors import ModelError


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    gain: float
    max_positions: int
    long_rope_threshold: int = 0
    """longrope: a sequence longer than this takes `long_frequencies`, at all of its positions."""
    long_frequencies: tuple[float, ...] = ()

    @classmethod
    def of(cls, config: PreTrainedConfig, layer_type: str, head_dim: int) -> Self:
        given: dict[str, Any] = dict(config.rope_parameters or {})
        rope = given.get(layer_type, given)
        kind, longest = rope["rope_type"], config.max_position_embeddings
        if kind == "default":
            rotary_dim = int(head_dim * rope.get("partial_rotary_factor", 1))
            return cls(
                tuple((1 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim)).tolist()),
                1,
                longest,
            )
        if kind not in ROPE_INIT_FUNCTIONS:
            raise ModelError(f"the model's rope_type, {kind!r}, is not supported")

        def derive(length: int | None) -> tuple[tuple[float, ...], float]:
            named = None if rope is given else layer_type
            frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=named)
            return tuple(frequencies.tolist()), gain

        original = rope.get("original_max_position_embeddings", longest)
        if kind == "longrope":
            return cls(*derive(None), longest, original, derive(original + 1)[0])
        # These two are switched on in a config whose own limit is left as it was.
        if kind in ("linear", "yarn") and rope is given:
            longest = max(longest, int(original * (rope["factor"] or 1)))
        return cls(*derive(None), longest)

    def table(self, positions: int, device: torch.device) -> Tensor:
        """Cosines, then sines, in float32. The rows of long sequences start at `long_rope_threshold`."""
        stretches = [(self.frequencies, positions)]
        if 0 < self.long_rope_threshold < positions:
            stretches = [(self.frequencies, self.long_rope_threshold), (self.long_frequencies, positions)]
        angles = torch.cat(
            [
                torch.outer(
                    torch.arange(length, device=device).float(), torch.tensor(frequencies, device=device)
                )
                for frequencies, length in stretches
            ]
        )
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.gain
