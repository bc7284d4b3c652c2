"""What a layer declares about its KV cache or its recurrent state. Importing this loads no torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

BLOCK_SIZE = 16
"""Tokens in one block of the paged KV cache."""


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def first_visible_block(position: int, window: int) -> int:
    """The first block that the token at `position` attends to. A window of 0 is full attention."""
    return max(position - window + 1, 0) // BLOCK_SIZE if window else 0


@dataclass(frozen=True)
class AttentionHeads:
    """One layer's attention heads on one tensor-parallel rank."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    softcap: float = 0.0
    """Scores become softcap * tanh(score / softcap). 0 disables it."""
    latent_dim: int = 0
    """MLA: a value is the first `latent_dim` elements of its key, and is not stored again. 0 disables it."""

    @property
    def v_head_dim(self) -> int:
        return self.latent_dim or self.head_dim


@dataclass(frozen=True)
class CacheSpec:
    """The kind, shape and dtype of one layer's cache.

    Layers with equal specs form a cache group. A group has one block pool, and each sequence has one block
    table for it. Every layer has its own tensor, which those block numbers index.
    """

    heads: AttentionHeads
    dtype: "torch.dtype"
    """The model's, or float8_e4m3fn. FP8 has no scale: keys and values are stored by `quantized.to_fp8`."""
    window: int = 0
    """A token attends to the last `window` tokens, itself included. 0 is full attention."""

    @property
    def kind(self) -> Literal["full", "sliding_window"]:
        return "sliding_window" if self.window else "full"

    def shape(self, num_blocks: int) -> tuple[int, ...]:
        """[keys and values, blocks, KV heads, tokens, head_dim]. MLA stores keys alone."""
        heads = self.heads
        return (1 if heads.latent_dim else 2, num_blocks, heads.num_kv_heads, BLOCK_SIZE, heads.head_dim)

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape(1)) * self.dtype.itemsize


@dataclass(frozen=True)
class StateSpec:
    """The recurrent state of one Gated DeltaNet layer on one tensor-parallel rank.

    A state has the same size at any length. It lies in a slot, and a slot's number indexes every such layer's
    tensors. Neighbouring value heads share a key head.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def conv_channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    def conv_shape(self, num_slots: int) -> tuple[int, ...]:
        """The convolution's last inputs, in the model's dtype: a ring, by position modulo conv_width.

        That is one more than the next token needs. So a decode overwrites no input that it reads, and the
        last token can be computed again.
        """
        return num_slots, self.conv_width, self.conv_channels

    def recurrent_shape(self, num_slots: int) -> tuple[int, ...]:
        """In float32."""
        return num_slots, self.num_value_heads, self.key_dim, self.value_dim

    def slot_bytes(self, dtype: "torch.dtype") -> int:
        return math.prod(self.conv_shape(1)) * dtype.itemsize + math.prod(self.recurrent_shape(1)) * 4
