"""The interface that the Triton back end and the PyTorch back end both implement."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from lorakeet.kernels.batch import Batch
from lorakeet.kernels.kv_cache import CacheSpec, StateSpec
from lorakeet.kernels.quantized import Weight
from lorakeet.kernels.sampling import SamplingMetadata

Partials = Tensor
"""[partials, rows, outputs]: a matmul's result as partial sums, which the next kernel adds as it loads them.

The partials are those of split-K, and one more for LoRA. Neither then needs a reduction kernel or atomics.
"""


def sum_partials(partials: Partials) -> Tensor:
    return partials[0] if len(partials) == 1 else partials.sum(0)


@dataclass(frozen=True)
class Linear:
    """Up to six linear modules that share an input, merged into one matrix, such as q, k and v."""

    weight: Weight
    """[outputs, inputs]; or [groups, outputs, inputs] for a grouped matmul, with modules for each group."""
    bias: Tensor | None
    """[outputs], or [groups, outputs]."""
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
    function: Literal["silu", "gelu", "gelu_tanh", "clamped_silu"]
    gated: bool
    """The input is [gate, up], and the result is function(gate) * up."""
    limit: float = 0.0
    alpha: float = 0.0
    """For `clamped_silu`, which is gpt-oss's and always gated. With g = min(gate, limit), its result is
    g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)."""


class Routing(NamedTuple):
    """A softmax router: each row goes to its `top_k` experts, weighted by their probabilities."""

    top_k: int
    renormalize: bool
    scale: float
    shared_gate: bool = False
    """The logits end in one more column, which is no expert's: see `ForwardOps.sigmoid_gate`."""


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


class StateCache(NamedTuple):
    """One recurrent layer's states, by slot. `StateSpec` has their shapes."""

    conv: Tensor
    recurrent: Tensor


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """How a layer's attention differs from Llama's."""

    gated: bool = False
    """In `qkv`, each query head is followed by a gate of its size. The result is times sigmoid(gate)."""
    kv: Literal["separate", "values_from_keys", "shared"] = "separate"
    """`values_from_keys`: `qkv` has no values. They are the keys as they were before QK-norm and RoPE.
    `shared`: it has queries alone, and nothing is stored: an earlier layer has filled the cache."""
    norm_values: bool = False
    """Each value head gets an RMSNorm with no weight, and with the eps of `qk_norms`."""
    sinks: Tensor | None = None
    """float32 [heads]: one more score in each softmax, which has no value and is not scaled."""
    query_scales: Tensor | None = None
    """float32, indexed as `cos_sin` is: a factor for the queries at each position."""


PLAIN_ATTENTION = AttentionOptions()


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    """What a Gated DeltaNet layer has besides its projections, in float32."""

    conv: Tensor
    """[conv_width, channels]. The last row multiplies the token's own input."""
    decay_rate: Tensor
    """[value heads]: exp(A_log)."""
    dt_bias: Tensor
    norm: Norm
    """Of each value head's output."""


class ForwardOps(Protocol):
    """The operations of a forward pass, bound to one batch. Each applies every row's own adapter."""

    def embed(self, table: Tensor, first_token: int, out: Tensor) -> None:
        """Looks up the batch's tokens in a shard that starts at `first_token`. Other tokens give zeros."""

    def linear(self, x: Tensor, linear: Linear) -> Partials: ...

    def mlp(self, x: Tensor, gate_up_proj: Linear, down_proj: Linear, activation: Activation) -> Partials:
        """`linear`, `activate` and `linear`, which a back end may fuse."""

    def grouped_linear(
        self, x: Tensor, linear: Linear, groups: Groups, bias_weights: Tensor | None = None
    ) -> Partials:
        """[partials, pairs, outputs], before `rescale`. x has one row for each pair, or for each row of the
        batch. Only a quantized weight, in a batch of one row, gives several partials.

        `bias_weights` has a factor for each pair's bias: the router's, which x has been multiplied by.
        """

    def rescale(self, partials: Partials, linear: Linear) -> Partials:
        """Applies DoRA's gains and LoRA's biases (see `packed`). `linear` calls this itself."""

    def add_norm(
        self,
        updates: Sequence[Partials],
        residual: Tensor,
        norm: Norm | None,
        update_norm: Norm | None = None,
        scale: float | None = None,
        feeds: Linear | None = None,
    ) -> Tensor:
        """Adds up to two updates to the residual, in place, and returns the normalized residual.

        `update_norm` is applied to the updates' sum first, as in Gemma's post-attention norm. `scale`
        multiplies the residual after the addition, in place too. With no `norm`, the result is `residual`.
        `feeds` is the linear that will read the result. A back end may also write that in the form it takes.
        """

    def sum_normed(self, updates: tuple[Partials, Partials], norms: tuple[Norm, Norm]) -> Partials:
        """Applies its own RMSNorm to each update, and adds the two. They may be strided, as in `add_norm`."""

    def sigmoid_gate(self, partials: Partials, logits: Partials) -> Partials:
        """Multiplies each row by the sigmoid of the last column of its logits."""

    def per_layer_inputs(self, projected: Partials, embedded: Tensor, norm: Norm, scale: float) -> Tensor:
        """Gemma 4's (norm(projected) + scale * embedded) / sqrt(2), as [rows, layers, size].

        Both inputs have layers * size columns, and the norm is over each layer's.
        """

    def activate(self, partials: Partials, activation: Activation, weights: Tensor | None = None) -> Tensor:
        """`weights` has a factor for each row of the result: the router's, for experts.

        Or it is [rows, size], a factor for each element, with any stride between its rows.
        """

    def attention(
        self,
        qkv: Partials,
        cos_sin: Tensor,
        cache: KVCache,
        qk_norms: tuple[Norm, Norm] | None,
        options: AttentionOptions = PLAIN_ATTENTION,
        mean_squares: Tensor | None = None,
    ) -> Tensor:
        """Applies QK-norm and RoPE, stores keys and values, and computes causal attention.

        `cos_sin` is [positions, rotary_dim]: cosines, then sines. With `mean_squares`, QK-norm spans all
        heads: it divides by the roots of these, and its weights have an element for each of this rank's.
        """

    def qk_mean_squares(self, qkv: Partials, cache: KVCache) -> Tensor:
        """float32 [rows, 2]: of each row's queries, and of its keys, over all of this rank's heads."""

    def gated_delta(self, projected: Partials, weights: DeltaWeights, cache: StateCache) -> Tensor:
        """Gated DeltaNet between its projections. Returns [rows, value heads * value_dim].

        `projected` is q, k, v, z (as wide as v), b and a (one for each value head). q, k and v pass a causal
        convolution and SiLU. Each head of q and k is divided by sqrt(its sum of squares + 1e-6), and q also
        by sqrt(key_dim). Then, for each token and value head, with its state S of [key_dim, value_dim]:

            S *= exp(-decay_rate * softplus(a + dt_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            result = norm(q @ S) * silu(z)

        `Batch.state_slots` says where states are read and written.
        """

    def store_latent(
        self, qkv: Partials, cos_sin: Tensor, cache: KVCache, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """MLA. `qkv` is the queries and then one key, each ending in its interleaved RoPE part.

        Stores the key, and returns q_nope and q_rope, each [rows, heads, size].
        """

    def latent_attention(self, q_latent: Tensor, q_rope: Tensor, cache: KVCache) -> Tensor:
        """MLA. `q_latent` and the result are [rows, heads, latent_dim]."""

    def route(
        self, logits: Partials, routing: Routing, expert_scales: Tensor | None = None
    ) -> tuple[Groups, Tensor]:
        """Also returns each pair's weight, which is last multiplied by its expert's float32 scale."""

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
    state_spec: StateSpec | None = None
    """Of the recurrent layers, if the model has any."""
