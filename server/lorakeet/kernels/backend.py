"""The one interface behind which the Triton kernels and their PyTorch counterparts stand."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from lorakeet.kernels.batch import BLOCK_SIZE, Batch

Partials = Tensor
"""[n, rows, width]: a matrix product as n terms, which the step that reads it next adds up.

Splitting a product over its inputs, and computing LoRA beside it, then cost no launch of their own.
"""


@dataclass(frozen=True)
class Linear:
    """Up to three of the model's linear modules that share an input, stacked into one matrix."""

    weight: Tensor
    """[outputs, inputs], or [groups, outputs, inputs] with modules of their own for each group."""
    bias: Tensor | None
    output_sizes: tuple[int, ...]
    """The outputs of each module."""
    module: int
    """The first module's place in an adapter's table. The others follow it."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm; or, with a bias, a layer norm. The vectors are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    module: int


class Activation(NamedTuple):
    function: Literal["silu", "gelu", "gelu_tanh"]
    gated: bool
    """The input is a gate and then as many values, which the activated gate multiplies."""


@dataclass(frozen=True)
class AttentionHeads:
    """The attention heads of one rank."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    softcap: float = 0.0
    """Scores are softly bounded by this, unless it is 0."""
    latent_dim: int = 0
    """Unless this is 0, a value is the first `latent` numbers of its key, and is not stored again."""

    @property
    def v_head_dim(self) -> int:
        return self.latent_dim or self.head_dim

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        """Of one layer: keys, then values."""
        return (1 if self.latent_dim else 2, pages, self.num_kv_heads, BLOCK_SIZE, self.head_dim)


class Routing(NamedTuple):
    """Each row goes to its `top_k` likeliest experts, weighted by their probabilities."""

    top_k: int
    renormalize: bool
    scale: float


@dataclass(frozen=True)
class Groups:
    """Pairs of a row and a group (an expert, or a head). Row r's pairs start at r * `per_row`."""

    per_row: int
    of_pair: Tensor
    order: Tensor
    """The pairs, by group and then by row."""
    bounds: Tensor
    """Where each group starts in `order`, and where the last one ends."""


@dataclass(frozen=True)
class SamplingMetadata:
    """How to choose a token from each row of logits. Every field has one value for each row."""

    temperature: Tensor
    """0 chooses the largest logit."""
    top_p: Tensor
    min_p: Tensor
    seed: Tensor


class ForwardOps(Protocol):
    """The operations of a forward pass, bound to one batch. Each applies each row's own adapter."""

    def embed(self, table: Tensor, first_token: int, out: Tensor) -> None:
        """Looks up the batch's tokens in a table that starts at `first_token`. Others give zeros."""

    def linear(self, x: Tensor, linear: Linear) -> Partials: ...

    def grouped_linear(self, x: Tensor, linear: Linear, groups: Groups) -> Tensor:
        """[pairs, outputs], before `rescale`. x has one row for each pair, or for each row of the batch."""

    def rescale(self, partials: Partials, linear: Linear) -> Partials:
        """Applies the gains and shifts of `packed`. `linear` has done so already."""

    def add_norm(
        self, updates: Sequence[Partials], residual: Tensor, norm: Norm, update_norm: Norm | None = None
    ) -> Tensor:
        """Adds up to two updates to the residual, in place, and returns the residual's norm."""

    def activate(self, partials: Partials, activation: Activation, weights: Tensor | None = None) -> Tensor:
        """`weights` has a factor for each row of the product."""

    def attend(
        self, qkv: Partials, rotary: Tensor, cache: Tensor, window: int, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """Norms and rotates queries and keys, stores keys and values, and attends causally.

        `rotary` is [positions, n], cosines then sines, for the first n numbers of a head. A token sees the
        last `window` tokens, itself included, or with 0 all.
        """

    def store_latent(
        self, partials: Partials, rotary: Tensor, cache: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """The product is the queries and then one key, each ending in its rotary part, in adjacent pairs.

        Stores the key, and returns the queries' plain and rotated parts, each [rows, heads, size].
        """

    def attend_latent(self, queries: Tensor, rotated: Tensor, cache: Tensor) -> Tensor:
        """The queries and the result are [rows, heads, latent]."""

    def route(self, logits: Partials, routing: Routing) -> tuple[Groups, Tensor]:
        """Also returns each pair's weight."""

    @property
    def by_head(self) -> Groups:
        """Pairs each row with each query head."""


class GraphKey(NamedTuple):
    """A class of decode batches that all launch the same kernels, on tables at fixed addresses."""

    rows: int
    load: Literal["base", "few", "many"]
    """How much LoRA work there is."""
    has_dora_bias_or_norm: bool


class Backend(Protocol):
    name: str
    sampled_tokens: Tensor
    """The previous step's tokens, which a batch can refer to before the host has seen them."""
    pool: Tensor
    """The bytes of the resident adapters."""
    graphs: Sequence[GraphKey]

    def graph_for(self, batch: Batch) -> GraphKey | None: ...

    def begin(self, batch: Batch, graph: GraphKey | None = None) -> ForwardOps:
        """With a graph, the batch is padded to its rows."""

    def compiling(self, threads: int) -> AbstractContextManager[None]:
        """Within this, kernels are compiled side by side, and not run."""

    def upload(self, values: Tensor) -> Tensor:
        """Brings a small tensor to the device without waiting for the device."""

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor: ...


@dataclass(frozen=True)
class BackendConfig:
    """What a back end must make room for."""

    device: torch.device
    dtype: torch.dtype
    heads: AttentionHeads
    windows: frozenset[int]
    sequences: int
    pages: int
    """The most that one batch can name."""
    modules: int
    """The entries of an adapter's table."""
    pool_bytes: int
