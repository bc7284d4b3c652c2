"""Gated DeltaNet: the causal convolution and the recurrence. See `ForwardOps.gated_delta`."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.backend import DeltaWeights, StateCache
from lorakeet.kernels.batch import NO_SLOT, Batch
from lorakeet.kernels.kv_cache import StateSpec

_CHUNK = 64
_L2_EPS = 1e-6


class _Tokens(NamedTuple):
    """What the recurrence takes of some tokens, in float32. Each is [tokens, value heads, size]."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    log_decay: Tensor


class GatedDelta:
    """One batch's recurrence, for all its layers."""

    def __init__(self, batch: Batch, spec: StateSpec, device: torch.device) -> None:
        self._batch, self.spec, slots = batch, spec, batch.state_slots
        self._sources, self._targets, self._repeats, positions = (
            torch.from_numpy(column[: batch.num_decodes]).to(device).long()
            for column in (slots.sources, slots.targets, slots.repeats, batch.context_lens)
        )
        self._ring_rows = (
            positions[:, None] + 1 + torch.arange(spec.conv_width, device=device)
        ) % spec.conv_width
        """For each decode, where its convolution's inputs lie in the ring, oldest first."""

    def forward(self, qkv: Tensor, b: Tensor, a: Tensor, weights: DeltaWeights, cache: StateCache) -> Tensor:
        """[rows, value heads, value_dim] in float32, before the gated norm."""
        batch, slots = self._batch, self._batch.state_slots
        log_decay = -weights.decay_rate * functional.softplus(a.float() + weights.dt_bias)
        gates = torch.stack([b.float().sigmoid(), log_decay], dim=-1)
        out = gates.new_empty(len(qkv), self.spec.num_value_heads, self.spec.value_dim)
        if count := batch.num_decodes:
            out[:count] = self._decode(qkv[:count], gates[:count], weights, cache)
        for index in range(count, len(batch.query_lens)):
            first, source = int(batch.query_starts[index]), int(slots.sources[index])
            window, state = (torch.zeros_like(t[0]) if source == NO_SLOT else t[source] for t in cache)
            window = window.roll(-(position := int(batch.context_lens[index])), 0)
            stops = [(length, slot) for owner, length, slot in slots.snapshots.tolist() if owner == index]
            stops = [(0, NO_SLOT), *stops, (int(batch.query_lens[index]), int(slots.targets[index]))]
            for (start, _), (end, slot) in pairwise(stops):
                for chunk in range(start, end, _CHUNK):
                    rows = slice(first + chunk, first + min(chunk + _CHUNK, end))
                    inputs = torch.cat([window, qkv[rows]])
                    windows, window = inputs[1:].unfold(0, len(window), 1).mT, inputs[-len(window) :]
                    out[rows], state = _advance_chunk(self._tokens(windows, gates[rows], weights), state)
                if slot != NO_SLOT:
                    cache.conv[slot], cache.recurrent[slot] = window.roll(position + end, 0), state
        return out

    def _decode(self, qkv: Tensor, gates: Tensor, weights: DeltaWeights, cache: StateCache) -> Tensor:
        rings, states = cache.conv[self._sources], cache.recurrent[self._sources]
        is_new, repeats = self._sources == NO_SLOT, self._repeats.bool()[:, None, None]
        rings[is_new], states[is_new] = 0, 0
        rows = torch.arange(len(qkv), device=qkv.device)
        rings[rows, self._ring_rows[:, -1]] = qkv
        windows = rings[rows[:, None], self._ring_rows]
        # With beta 0 and no decay, a repeated token leaves the state as it is.
        q, k, v, beta, log_decay = self._tokens(windows, gates.masked_fill(repeats, 0), weights)
        states *= log_decay.exp()[..., None]
        delta = beta[..., None] * (v[:, :, None] - k[:, :, None] @ states)
        states.addcmul_(k[..., None], delta)
        kept = slice(None) if (self._targets != NO_SLOT).all() else self._targets != NO_SLOT
        cache.conv[self._targets[kept]], cache.recurrent[self._targets[kept]] = rings[kept], states[kept]
        return (q[:, :, None] @ states)[:, :, 0]

    def _tokens(self, windows: Tensor, gates: Tensor, weights: DeltaWeights) -> _Tokens:
        """`windows` is [tokens, conv_width, channels]: each token's inputs to the convolution."""
        spec = self.spec
        mixed = functional.silu((windows.float() * weights.conv).sum(1))
        qk, v = mixed.tensor_split([2 * spec.num_key_heads * spec.key_dim], dim=1)
        qk = qk.unflatten(1, (-1, spec.key_dim))
        qk = qk * (qk.square().sum(-1, keepdim=True) + _L2_EPS).rsqrt()
        q, k = qk.repeat_interleave(spec.num_value_heads // spec.num_key_heads, dim=1).chunk(2, dim=1)
        return _Tokens(q * spec.key_dim**-0.5, k, v.unflatten(1, (-1, spec.value_dim)), *gates.split(1, -1))


def _advance_chunk(tokens: _Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of consecutive tokens, and the state after them.

    Each token's delta depends linearly on those before it, so one triangular solve gives them all.
    """
    q, k, v, beta, log_decay = (x.transpose(0, 1) for x in tokens)  # [heads, tokens, size]
    total = log_decay.cumsum(1)
    decay = (total - total.mT).tril().exp().tril()  # From the column's token to the row's.
    deltas = torch.linalg.solve_triangular(
        beta * decay * (k @ k.mT), beta * (v - total.exp() * (k @ state)), upper=False, unitriangular=True
    )
    out = total.exp() * (q @ state) + (decay * (q @ k.mT)) @ deltas
    return out.transpose(0, 1), total[:, -1:].exp() * state + (k * decay[:, -1:].mT).mT @ deltas
