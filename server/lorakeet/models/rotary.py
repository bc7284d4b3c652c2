"""RoPE's frequencies, and the table of cosines and sines that the kernels read."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorakeet.common.errors import ModelError


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    attention_factor: float
    max_positions: int
    long_rope_threshold: int = 0
    """LongRoPE: a longer sequence is prefilled again, with `long_frequencies` at every position. 0 is off."""
    long_frequencies: tuple[float, ...] = ()
    query_growth: float = 0.0
    query_period: int = 0
    """Ministral 3 multiplies queries by 1 + query_growth * ln(1 + position // query_period)."""

    @classmethod
    def of(cls, config: PreTrainedConfig, layer_type: str, head_dim: int, *, partial: bool) -> Self:
        given: dict[str, Any] = dict(config.rope_parameters or {})
        rope = given.get(layer_type, given)
        kind, max_positions = rope["rope_type"], config.max_position_embeddings
        if kind == "default":
            rotary_dim = int(head_dim * rope.get("partial_rotary_factor", 1)) if partial else head_dim
            return cls(
                tuple((1 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2) / rotary_dim)).tolist()),
                1,
                max_positions,
            )
        if kind not in ROPE_INIT_FUNCTIONS:
            raise ModelError(f"the model's rope_type, {kind!r}, is not supported")

        def derive(length: int | None) -> tuple[tuple[float, ...], float]:
            named = None if rope is given else layer_type
            frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](
                config, seq_len=length, layer_type=named
            )
            return tuple(frequencies.tolist()), attention_factor

        original = rope.get("original_max_position_embeddings", max_positions)
        if kind == "longrope":
            return cls(*derive(None), max_positions, original, derive(original + 1)[0])
        # Users turn these two on to extend the context, and leave max_position_embeddings as it was.
        if kind in ("linear", "yarn") and rope is given:
            max_positions = max(max_positions, int(original * (rope["factor"] or 1)))
        return cls(*derive(None), max_positions)

    def without_rotation(self) -> Self:
        """For a layer with no RoPE. It then launches the same kernel as the others."""
        return type(self)((0.0,) * len(self.frequencies), 1, self.max_positions)

    def with_query_scaling(self, config: PreTrainedConfig) -> Self:
        rope: dict[str, Any] = dict(config.rope_parameters or {})
        names = "llama_4_scaling_beta", "original_max_position_embeddings"
        if missing := [name for name in names if rope.get(name) is None]:
            raise ValueError(f"rope_parameters has no {missing[0]}")
        if self.long_rope_threshold:
            raise ModelError(f"the model has both {names[0]} and longrope, which is not supported")
        return replace(self, query_growth=rope[names[0]], query_period=rope[names[1]])

    def query_scales(self, positions: int, device: torch.device) -> Tensor | None:
        if not self.query_growth or positions <= self.query_period:
            return None
        return 1 + self.query_growth * (torch.arange(positions, device=device) // self.query_period).log1p()

    def table_bytes(self, positions: int) -> int:
        return 2 * len(self.frequencies) * (positions + self.long_rope_threshold) * 4

    def cos_sin_table(self, positions: int, device: torch.device) -> Tensor:
        """[positions, rotary_dim] in float32: cosines, then sines.

        With LongRoPE, the rows for long sequences follow the first `long_rope_threshold` rows.
        """
        sections = [(self.frequencies, positions)]
        if 0 < self.long_rope_threshold < positions:
            sections = [(self.frequencies, self.long_rope_threshold), (self.long_frequencies, positions)]
        angles = torch.cat(
            [
                torch.outer(
                    torch.arange(length, device=device).float(), torch.tensor(frequencies, device=device)
                )
                for frequencies, length in sections
            ]
        )
        return torch.cat([angles.cos(), angles.sin_()], dim=-1).mul_(self.attention_factor)
