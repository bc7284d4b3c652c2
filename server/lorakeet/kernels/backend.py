"""The interface that the Triton back end and the PyTorch back end both implement."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from lorakeet.kernels.batch import Batch
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.kernels.sampling import SamplingMetadata

Partials = Tensor
"""[partials, rows, outputs]: a matmul's result as partial sums, which the next kernel adds as it loads them.

The partials are those of split-K, and one more for LoRA. Neither then needs a reduction kernel or atomics.
"""


@dataclass(frozen=True)
class Linear:
    """Up to three linear modules that share an input, merged into one matrix, such as q, k and v."""

    weight: Tensor
    """[outputs, inputs]; or [groups, outputs, inputs] for a grouped matmul, with modules for each group."""
    bias: Tensor | None
    output_sizes: tuple[int, ...]
    """Of each module."""
    module: int
    """The first module's index in an adapter's table. The others follow it."""


@dataclass(frozen=True)
class Norm:
    """RMSNorm; or LayerNorm if it has a bias. The vectors are float32."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    module: int
    """Its index in an adapter's table."""


class Activation(NamedTuple):
    function: Literal["silu", "gelu", "gelu_tanh"]
    gated: bool
    """The input is [gate, up], and the result is function(gate) * up."""


class Routing(NamedTuple):
    """A softmax router: each row goes to its `top_k` experts, weighted by their probabilities."""

    top_k: int
    renormalize: bool
    scale: float


@dataclass(frozen=True)
class Groups:
    """The (row, group) pairs of a grouped matmul. A group is an expert, or a head of MLA.

    Row r has the pairs from r * per_row on.
    """

    per_row: int
    group_ids: Tensor
    """For each pair."""
    sorted_pairs: Tensor | None = None
    """The pairs, sorted by group and then by row. None if they are too few to be worth sorting."""
    group_starts: Tensor | None = None
    """Where each group starts in `sorted_pairs`, and where the last one ends."""


class KVCache(NamedTuple):
    """One layer's cache."""

    tensor: Tensor
    group: int
    """The index of its spec in `BackendConfig.cache_specs`."""


class ForwardOps(Protocol):
    """The operations of a forward pass, bound to one batch. Each applies every row's own adapter."""

    def embed(self, table: Tensor, first_token: int, out: Tensor) -> None:
        """Looks up the batch's tokens in a shard that starts at `first_token`. Other tokens give zeros."""

    def linear(self, x: Tensor, linear: Linear) -> Partials: ...

    def mlp(self, x: Tensor, gate_up_proj: Linear, down_proj: Linear, activation: Activation) -> Partials:
        """`linear`, `activate` and `linear`, which a back end may fuse."""

    def grouped_linear(self, x: Tensor, linear: Linear, groups: Groups) -> Tensor:
        """[pairs, outputs], before `rescale`. x has one row for each pair, or for each row of the batch."""

    def rescale(self, partials: Partials, linear: Linear) -> Partials:
        """Applies DoRA's gains and LoRA's biases (see `packed`). `linear` calls this itself."""

    def add_norm(
        self, updates: Sequence[Partials], residual: Tensor, norm: Norm, update_norm: Norm | None = None
    ) -> Tensor:
        """Adds up to two updates to the residual, in place, and returns the normalized residual.

        `update_norm` is applied to the updates' sum first, as in Gemma's post-attention norm.
        """

    def activate(self, partials: Partials, activation: Activation, weights: Tensor | None = None) -> Tensor:
        """`weights` has a factor for each row of the result: the router's, for experts."""

    def attention(
        self, qkv: Partials, cos_sin: Tensor, cache: KVCache, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """Applies QK-norm and RoPE, stores keys and values, and computes causal attention.

        `cos_sin` is [positions, rotary_dim]: cosines, then sines.
        """

    def store_latent(
        self, qkv: Partials, cos_sin: Tensor, cache: KVCache, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """MLA. `qkv` is the queries and then one key, each ending in its interleaved RoPE part.

        Stores the key, and returns q_nope and q_rope, each [rows, heads, size].
        """

    def latent_attention(self, q_latent: Tensor, q_rope: Tensor, cache: KVCache) -> Tensor:
        """MLA. `q_latent` and the result are [rows, heads, latent_dim]."""

    def route(self, logits: Partials, routing: Routing) -> tuple[Groups, Tensor]:
        """Also returns each pair's weight."""

    def head_groups(self, num_heads: int) -> Groups:
        """Pairs each row with each query head."""


class GraphKey(NamedTuple):
    """A class of decode batches that launch the same kernels, and so can replay one CUDA graph."""

    batch_size: int
    lora_load: Literal["base", "few", "many"]
    """How much LoRA work the batch has: none, that of one or two small adapters, or more."""
    has_dora_bias_or_norm: bool


class Backend(Protocol):
    name: str
    sampled_tokens: Tensor
    """The result of the last `sample`, which the next batch can refer to before the host has read it."""
    pool: Tensor
    """The bytes of the resident adapters."""
    graph_keys: Sequence[GraphKey]

    def graph_key(self, batch: Batch) -> GraphKey | None:
        """None if the batch must run eagerly."""

    def prepare(self, batch: Batch, graph: GraphKey | None = None) -> ForwardOps:
        """Uploads the batch's metadata. With a graph, it is padded and goes to that graph's fixed buffers."""

    def compile_only(self, threads: int) -> AbstractContextManager[None]:
        """Within this, launching a kernel compiles it, in parallel with others, and does not run it."""

    def upload(self, values: Tensor) -> Tensor:
        """Copies a small tensor to the device without waiting for the device."""

    def sample(self, logits: Tensor, metadata: SamplingMetadata, token_counts: Tensor) -> Tensor:
        """Returns one token for each row, as a view of `sampled_tokens`. The logits are left unchanged.

        `token_counts` is int32 [sequences, at least the logits' width]; see `sampling.IN_PROMPT`.
        """


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """What a back end sizes its buffers for."""

    device: torch.device
    dtype: torch.dtype
    cache_specs: tuple[CacheSpec, ...]
    """One for each cache group."""
    max_num_seqs: int
    max_model_len: int
    num_modules: int
    """The entries of an adapter's table."""
    pool_bytes: int
