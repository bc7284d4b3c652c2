"""The one interface behind which the Triton kernels and their PyTorch counterparts stand."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from lorakeet.kernels.batch import Batch

Addends = Tensor
"""[n, rows, width]: a matrix product as n terms, which the step that reads it next adds up.

Splitting a product over its inputs, and computing LoRA beside it, then cost no launch of their own.
"""


@dataclass(frozen=True)
class Linear:
    """Up to three of the model's linear modules that share an input, stacked into one matrix."""

    weight: Tensor
    bias: Tensor | None
    widths: tuple[int, ...]
    """The outputs of each module."""
    module: int
    """The first module's place in an adapter's table. The others follow it."""


@dataclass(frozen=True)
class Heads:
    """The attention heads of one rank."""

    queries: int
    kv: int
    size: int
    scale: float


@dataclass(frozen=True)
class Draws:
    """How to choose a token from each row of logits. Every field has one value for each row."""

    temperature: Tensor
    """0 chooses the largest logit."""
    top_p: Tensor
    min_p: Tensor
    seed: Tensor


class Step(Protocol):
    """The operations of a forward pass, bound to one batch."""

    def embed(self, table: Tensor, first_token: int) -> Tensor:
        """Looks up the batch's tokens in a table that starts at `first_token`. Others give zeros."""

    def project(self, x: Tensor, linear: Linear) -> Addends:
        """The base product, and each row's own adapter."""

    def add_norm(self, update: Addends, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds the update to the residual, in place, and returns the residual's RMS norm."""

    def attend(self, qkv: Addends, rotary: Tensor, cache: Tensor, heads: Heads) -> Tensor:
        """Rotates queries and keys, stores keys and values, and attends causally.

        `rotary` is [positions, size], cosines then sines; `cache` is [2, pages, heads.kv, PAGE, size].
        """

    def activate(self, gate_up: Addends) -> Tensor:
        """silu(gate) * up."""


class Backend(Protocol):
    name: str
    drawn: Tensor
    """The previous step's tokens, which a batch can refer to before the host has seen them."""
    pool: Tensor
    """The bytes of the resident adapters."""

    def begin(self, batch: Batch, graph_rows: int | None = None) -> Step:
        """With `graph_rows`, the batch is padded to that size, and its tables lie at fixed addresses."""

    def fits_graph(self, batch: Batch) -> bool: ...

    def upload(self, values: Tensor) -> Tensor:
        """Brings a small tensor to the device without waiting for the device."""

    def draw(self, logits: Tensor, draws: Draws) -> Tensor: ...


@dataclass(frozen=True)
class Capacity:
    """What a back end must make room for."""

    device: torch.device
    dtype: torch.dtype
    heads: Heads
    sequences: int
    pages: int
    """The most that one batch can name."""
    modules: int
    """The entries of an adapter's table."""
    pool_bytes: int
