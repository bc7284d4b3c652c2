"""A forward pass in PyTorch. Its matmuls return one partial each."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.profiler import record_function

from lorakeet.kernels.backend import (
    PLAIN_ATTENTION,
    Activation,
    AttentionOptions,
    BackendConfig,
    DeltaWeights,
    Groups,
    KVCache,
    Linear,
    Norm,
    Partials,
    Routing,
    StateCache,
    sum_partials,
)
from lorakeet.kernels.batch import Batch
from lorakeet.kernels.pytorch.attention import PagedAttention, apply_rope
from lorakeet.kernels.pytorch.gated_delta import GatedDelta
from lorakeet.kernels.pytorch.lora import BatchAdapters
from lorakeet.kernels.pytorch.matmul import matmul
from lorakeet.kernels.pytorch.tokens import look_up, resolve_token_ids
from lorakeet.kernels.quantized import MixedWeight

_ACTIVATIONS = {
    "silu": partial(functional.silu),
    "gelu": partial(functional.gelu),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _sort_pairs(group_ids: Tensor, num_groups: int) -> Groups:
    sorted_ids, sorted_pairs = group_ids.flatten().sort(stable=True)
    group_starts = torch.searchsorted(sorted_ids, torch.arange(num_groups + 1, device=group_ids.device))
    return Groups(group_ids.shape[1], group_ids.flatten(), sorted_pairs, group_starts)


class TorchOps:
    def __init__(self, batch: Batch, config: BackendConfig, sampled_tokens: Tensor, pool: Tensor) -> None:
        device = config.device
        self._batch = batch
        self._token_ids = resolve_token_ids(torch.from_numpy(batch.token_ids).to(device), sampled_tokens)
        self._positions = torch.from_numpy(batch.rope_positions()).to(device)
        self._attention = [
            PagedAttention(batch, group, spec, device) for group, spec in enumerate(config.cache_specs)
        ]
        self._gated_delta = config.state_spec and GatedDelta(batch, config.state_spec, device)
        self._adapters = BatchAdapters(batch, pool, config.dtype, config.num_modules)

    def embed(self, table: Tensor, first_token: int, out: Tensor) -> None:
        out.copy_(look_up(table, self._token_ids - first_token))

    def linear(self, x: Tensor, linear: Linear) -> Partials:
        with record_function("matmul"):
            out = matmul(x, linear.weight, linear.bias)
        if self._batch.has_adapter:
            with record_function("LoRA"):
                self._adapters.add(x, linear, out)
        return self.rescale(out[None], linear)

    def mlp(self, x: Tensor, gate_up_proj: Linear, down_proj: Linear, activation: Activation) -> Partials:
        return self.linear(self.activate(self.linear(x, gate_up_proj), activation), down_proj)

    def grouped_linear(
        self, x: Tensor, linear: Linear, groups: Groups, bias_weights: Tensor | None = None
    ) -> Partials:
        assert groups.sorted_pairs is not None and groups.group_starts is not None
        assert not isinstance(linear.weight, MixedWeight)
        x = x.repeat_interleave(len(groups.group_ids) // len(x), dim=0)
        out = x.new_empty(len(x), linear.weight.shape[1])
        with record_function("matmul"):
            for group, (start, end) in enumerate(pairwise(groups.group_starts.tolist())):
                if start < end:
                    pairs = groups.sorted_pairs[start:end]
                    out[pairs] = matmul(x[pairs], linear.weight[group])
        if linear.bias is not None:
            bias = linear.bias[groups.group_ids]
            out += bias if bias_weights is None else bias * bias_weights[:, None]
        if self._batch.has_adapter:
            with record_function("LoRA"):
                self._adapters.add_grouped(x, linear, groups, out)
        return out[None]

    def rescale(self, partials: Partials, linear: Linear) -> Partials:
        if not self._batch.has_dora_bias_or_norm:
            return partials
        out = sum_partials(partials)
        for rows, gain in self._adapters.vectors(linear.module, "gain", out.shape[1]):
            out[rows] *= gain
        for rows, shift in self._adapters.vectors(linear.module, "shift", out.shape[1]):
            out[rows] += shift
        return out[None]

    def add_norm(
        self,
        updates: Sequence[Partials],
        residual: Tensor,
        norm: Norm | None,
        update_norm: Norm | None = None,
        scale: float | None = None,
        feeds: Linear | None = None,
    ) -> Tensor:
        if updates:
            update = sum(map(sum_partials, updates[1:]), sum_partials(updates[0]))
            residual += self._norm(update, update_norm) if update_norm else update
        if scale is not None:
            residual *= scale
        return self._norm(residual, norm) if norm else residual

    def sum_normed(self, updates: tuple[Partials, Partials], norms: tuple[Norm, Norm]) -> Partials:
        return (
            self._norm(sum_partials(updates[0]), norms[0]) + self._norm(sum_partials(updates[1]), norms[1])
        )[None]

    def sigmoid_gate(self, partials: Partials, logits: Partials) -> Partials:
        return (sum_partials(partials) * sum_partials(logits)[:, -1:].sigmoid())[None]

    def per_layer_inputs(self, projected: Partials, embedded: Tensor, norm: Norm, scale: float) -> Tensor:
        normed = self._norm(sum_partials(projected).unflatten(1, (-1, len(norm.weight))), norm)
        return (normed + scale * embedded.view_as(normed)) * 2**-0.5

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        normalize = functional.rms_norm if norm.bias is None else functional.layer_norm
        out = normalize(x.float(), (len(norm.weight),), eps=norm.eps)
        out *= self._norm_vector(norm.weight, norm.module, "gain", x)
        if norm.bias is not None:
            out += self._norm_vector(norm.bias, norm.module, "shift", x)
        return out.to(x.dtype)

    def _norm_vector(self, base: Tensor, module: int, field: str, x: Tensor) -> Tensor:
        """A norm's weight or bias for each row of x: its adapter's, if that saved one."""
        if not self._batch.has_dora_bias_or_norm:
            return base
        vectors = base.repeat(len(x), *[1] * (x.ndim - 1))
        for rows, saved in self._adapters.vectors(module, field, len(base)):
            vectors[rows] = saved
        return vectors

    def activate(self, partials: Partials, activation: Activation, weights: Tensor | None = None) -> Tensor:
        halves = sum_partials(partials).chunk(1 + activation.gated, dim=-1)
        if activation.function == "clamped_silu":
            gate, limit = halves[0].clamp(max=activation.limit), activation.limit
            out = gate * (activation.alpha * gate).sigmoid() * (halves[1].clamp(-limit, limit) + 1)
        else:
            out = _ACTIVATIONS[activation.function](halves[0])
            if activation.gated:
                out *= halves[1]
        return out if weights is None else out.mul_(weights.view(len(out), -1))

    def attention(
        self,
        qkv: Partials,
        cos_sin: Tensor,
        cache: KVCache,
        qk_norms: tuple[Norm, Norm] | None,
        options: AttentionOptions = PLAIN_ATTENTION,
        mean_squares: Tensor | None = None,
    ) -> Tensor:
        attention = self._attention[cache.group]
        heads = attention.heads
        with record_function("attention"):
            x, gates = sum_partials(qkv).unflatten(1, (-1, heads.head_dim)), None
            if options.gated:
                end = 2 * heads.num_heads
                x, gates = torch.cat([x[:, :end:2], x[:, end:]], dim=1), x[:, 1:end:2]
            qk, values = x[:, : heads.num_heads + heads.num_kv_heads], x[:, -heads.num_kv_heads :]
            if qk_norms:
                qk = self._qk_norm(qk.tensor_split([heads.num_heads], dim=1), qk_norms, mean_squares)
                if options.norm_values:
                    normed = functional.rms_norm(values.float(), (heads.head_dim,), eps=qk_norms[0].eps)
                    values = normed.to(values.dtype)
            queries, keys = apply_rope(qk, cos_sin[self._positions]).tensor_split([heads.num_heads], dim=1)
            if options.query_scales is not None:
                queries *= options.query_scales[self._positions, None, None]
            if options.kv != "shared":
                attention.store(cache.tensor, keys, values)
            out = attention.forward(queries, cache.tensor, options.sinks)
            return (out if gates is None else out * gates.sigmoid()).flatten(1)

    def _qk_norm(self, qk: Sequence[Tensor], norms: tuple[Norm, Norm], mean_squares: Tensor | None) -> Tensor:
        if mean_squares is None:
            return torch.cat([self._norm(x, norm) for x, norm in zip(qk, norms, strict=True)], dim=1)
        normed = []
        for x, norm, mean_square in zip(qk, norms, mean_squares.T, strict=True):
            flat = x.flatten(1) * (mean_square[:, None] + norm.eps).rsqrt()
            normed.append((flat * self._norm_vector(norm.weight, norm.module, "gain", flat)).view_as(x))
        return torch.cat(normed, dim=1).to(qk[0].dtype)

    def qk_mean_squares(self, qkv: Partials, cache: KVCache) -> Tensor:
        heads = self._attention[cache.group].heads
        sizes = [
            count * heads.head_dim for count in (heads.num_heads, heads.num_kv_heads, heads.num_kv_heads)
        ]
        return torch.stack(
            [x.float().square().mean(1) for x in sum_partials(qkv).split(sizes, dim=1)[:2]], dim=1
        )

    def gated_delta(self, projected: Partials, weights: DeltaWeights, cache: StateCache) -> Tensor:
        assert self._gated_delta
        spec = self._gated_delta.spec
        with record_function("attention"):
            num_heads = spec.num_value_heads
            sizes = [spec.conv_channels, num_heads * spec.value_dim, num_heads, num_heads]
            qkv, z, b, a = sum_partials(projected).split(sizes, dim=1)
            out = self._norm(self._gated_delta.forward(qkv, b, a, weights, cache), weights.norm)
            return (out.flatten(1) * functional.silu(z.float())).to(z.dtype)

    def store_latent(
        self, qkv: Partials, cos_sin: Tensor, cache: KVCache, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        attention, rotary_dim = self._attention[cache.group], cos_sin.shape[1]
        queries, key = sum_partials(qkv).tensor_split([-attention.heads.head_dim], dim=1)
        q_nope, q_rope = queries.unflatten(1, (attention.heads.num_heads, -1)).tensor_split(
            [-rotary_dim], dim=2
        )
        latent, k_rope = key[:, None].tensor_split([-rotary_dim], dim=2)
        interleaved = torch.cat([q_rope, k_rope], dim=1)
        halves = torch.cat([interleaved[..., ::2], interleaved[..., 1::2]], dim=2)
        rotated = apply_rope(halves, cos_sin[self._positions])
        attention.store(cache.tensor, torch.cat([self._norm(latent, norm), rotated[:, -1:]], dim=2))
        return q_nope.contiguous(), rotated[:, :-1]

    def latent_attention(self, q_latent: Tensor, q_rope: Tensor, cache: KVCache) -> Tensor:
        with record_function("attention"):
            return self._attention[cache.group].forward(torch.cat([q_latent, q_rope], dim=2), cache.tensor)

    def route(
        self, logits: Partials, routing: Routing, expert_scales: Tensor | None = None
    ) -> tuple[Groups, Tensor]:
        num_experts = logits.shape[2] - routing.shared_gate
        probs = sum_partials(logits)[:, :num_experts].softmax(-1, dtype=torch.float32)
        weights, expert_ids = probs.topk(routing.top_k)
        if routing.renormalize:
            weights /= weights.sum(-1, keepdim=True)
        if expert_scales is not None:
            weights *= expert_scales[expert_ids]
        return _sort_pairs(expert_ids, num_experts), weights.flatten() * routing.scale

    def head_groups(self, num_heads: int) -> Groups:
        heads = torch.arange(num_heads, device=self._token_ids.device)
        return _sort_pairs(heads.repeat(len(self._token_ids), 1), num_heads)
