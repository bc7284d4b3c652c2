"""A forward pass in PyTorch. Its products have one term each."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.profiler import record_function

from lorakeet.kernels.backend import Activation, BackendConfig, Groups, Linear, Norm, Partials, Routing
from lorakeet.kernels.batch import Batch
from lorakeet.kernels.pytorch.attention import PagedAttention, rotate
from lorakeet.kernels.pytorch.lora import RowAdapters
from lorakeet.kernels.pytorch.tokens import look_up, resolve

_FUNCTIONS = {
    "silu": partial(functional.silu),
    "gelu": partial(functional.gelu),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _total(partials: Partials) -> Tensor:
    return partials[0] if len(partials) == 1 else partials.sum(0)


def _grouped(choices: Tensor, groups: int) -> Groups:
    ranked, order = choices.flatten().sort(stable=True)
    bounds = torch.searchsorted(ranked, torch.arange(groups + 1, device=choices.device))
    return Groups(choices.shape[1], choices.flatten(), order, bounds)


class TorchOps:
    def __init__(self, batch: Batch, capacity: BackendConfig, sampled_tokens: Tensor, pool: Tensor) -> None:
        device, self._heads, self._has_dora_bias_or_norm = (
            capacity.device,
            capacity.heads,
            batch.has_dora_bias_or_norm,
        )
        self._tokens = resolve(torch.from_numpy(batch.token_ids).to(device), sampled_tokens)
        self._positions = torch.from_numpy(batch.positions_and_slots()[0]).to(device)
        self._attention = {
            window: PagedAttention(batch, capacity.heads, window, device) for window in capacity.windows
        }
        self._adapters = RowAdapters(batch, pool, capacity.dtype, capacity.modules)
        self._lora = batch.has_adapter

    def embed(self, table: Tensor, first_token: int, out: Tensor) -> None:
        out.copy_(look_up(table, self._tokens - first_token))

    def linear(self, x: Tensor, linear: Linear) -> Partials:
        with record_function("base product"):
            out = functional.linear(x, linear.weight, linear.bias)
        if self._lora:
            with record_function("LoRA"):
                self._adapters.add(x, linear, out)
        return self.rescale(out[None], linear)

    def grouped_linear(self, x: Tensor, linear: Linear, groups: Groups) -> Tensor:
        x = x.repeat_interleave(len(groups.order) // len(x), dim=0)
        out = x.new_empty(len(x), linear.weight.shape[1])
        with record_function("base product"):
            for group, (start, end) in enumerate(pairwise(groups.bounds.tolist())):
                if start < end:
                    pairs = groups.order[start:end]
                    out[pairs] = functional.linear(x[pairs], linear.weight[group])
        if self._lora:
            with record_function("LoRA"):
                self._adapters.add_groups(x, linear, groups, out)
        return out

    def rescale(self, partials: Partials, linear: Linear) -> Partials:
        if not self._has_dora_bias_or_norm:
            return partials
        out = _total(partials)
        for rows, gain in self._adapters.vectors(linear.module, "gain", out.shape[1]):
            out[rows] *= gain
        for rows, shift in self._adapters.vectors(linear.module, "shift", out.shape[1]):
            out[rows] += shift
        return out[None]

    def add_norm(
        self, updates: Sequence[Partials], residual: Tensor, norm: Norm, update_norm: Norm | None = None
    ) -> Tensor:
        if updates:
            update = sum(map(_total, updates[1:]), _total(updates[0]))
            residual += self._norm(update, update_norm) if update_norm else update
        return self._norm(residual, norm)

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        size = len(norm.weight)
        standardise = functional.rms_norm if norm.bias is None else functional.layer_norm
        plain = standardise(x.float(), (size,), eps=norm.eps)
        out = plain * self._vector(norm.weight, norm.module, "gain", x)
        if norm.bias is not None:
            out += self._vector(norm.bias, norm.module, "shift", x)
        return out.to(x.dtype)

    def _vector(self, base: Tensor, module: int, field: str, x: Tensor) -> Tensor:
        """A norm's vector, as each row of x has it."""
        if not self._has_dora_bias_or_norm:
            return base
        vectors = base.repeat(len(x), *[1] * (x.ndim - 1))
        for rows, own in self._adapters.vectors(module, field, len(base)):
            vectors[rows] = own
        return vectors

    def activate(self, partials: Partials, activation: Activation, weights: Tensor | None = None) -> Tensor:
        halves = _total(partials).chunk(1 + activation.gated, dim=-1)
        out: Tensor = _FUNCTIONS[activation.function](halves[0])
        if activation.gated:
            out *= halves[1]
        return out if weights is None else out.mul_(weights[:, None])

    def attend(
        self, qkv: Partials, rotary: Tensor, cache: Tensor, window: int, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        heads, attention = self._heads, self._attention[window]
        with record_function("attention"):
            turning, values = (
                _total(qkv).unflatten(1, (-1, heads.head_dim)).tensor_split([-heads.num_kv_heads], dim=1)
            )
            if norms:
                both = turning.tensor_split([heads.num_heads], dim=1)
                turning = torch.cat([self._norm(x, norm) for x, norm in zip(both, norms, strict=True)], dim=1)
            queries, keys = rotate(turning, rotary[self._positions]).tensor_split([heads.num_heads], dim=1)
            attention.store(cache, keys, values)
            return attention.attend(queries, cache).flatten(1)

    def store_latent(
        self, partials: Partials, rotary: Tensor, cache: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        heads, rotary_dim = self._heads, rotary.shape[1]
        queries, key = _total(partials).tensor_split([-heads.head_dim], dim=1)
        plain, tails = queries.unflatten(1, (heads.num_heads, -1)).tensor_split([-rotary_dim], dim=2)
        latent, tail = key[:, None].tensor_split([-rotary_dim], dim=2)
        pairs = torch.cat([tails, tail], dim=1)
        rotated = rotate(torch.cat([pairs[..., ::2], pairs[..., 1::2]], dim=2), rotary[self._positions])
        self._attention[0].store(cache, torch.cat([self._norm(latent, norm), rotated[:, -1:]], dim=2))
        return plain.contiguous(), rotated[:, :-1]

    def attend_latent(self, queries: Tensor, rotated: Tensor, cache: Tensor) -> Tensor:
        with record_function("attention"):
            return self._attention[0].attend(torch.cat([queries, rotated], dim=2), cache)

    def route(self, logits: Partials, routing: Routing) -> tuple[Groups, Tensor]:
        weights, choices = _total(logits).softmax(-1, dtype=torch.float32).topk(routing.top_k)
        if routing.renormalize:
            weights /= weights.sum(-1, keepdim=True)
        return _grouped(choices, logits.shape[2]), weights.flatten() * routing.scale

    @cached_property
    def by_head(self) -> Groups:
        heads = torch.arange(self._heads.num_heads, device=self._tokens.device)
        return _grouped(heads.repeat(len(self._tokens), 1), len(heads))
