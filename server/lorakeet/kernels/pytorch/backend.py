"""The PyTorch back end."""

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.backend import Addends, Capacity, Draws, Heads, Linear
from lorakeet.kernels.batch import Batch
from lorakeet.kernels.pytorch import sampling
from lorakeet.kernels.pytorch.attention import PagedAttention, rotate
from lorakeet.kernels.pytorch.lora import GroupedLora


class TorchStep:
    """Its products have one term each."""

    def __init__(self, batch: Batch, capacity: Capacity, drawn: Tensor, pool: Tensor) -> None:
        tokens = torch.from_numpy(batch.tokens).to(capacity.device).long()
        self._tokens = torch.where(tokens < 0, drawn[(-1 - tokens).clamp(min=0)], tokens)
        self._positions = torch.from_numpy(batch.places()[0]).to(capacity.device)
        self._attention = PagedAttention(batch, capacity.heads, capacity.device)
        self._lora = GroupedLora(batch, pool, capacity.dtype) if batch.has_lora else None

    def embed(self, table: Tensor, first_token: int) -> Tensor:
        rows = self._tokens - first_token
        inside = (rows >= 0) & (rows < len(table))
        return table[rows * inside] * inside[:, None]

    def project(self, x: Tensor, linear: Linear) -> Addends:
        with torch.profiler.record_function("base product"):
            out = functional.linear(x, linear.weight, linear.bias)
        if self._lora:
            with torch.profiler.record_function("LoRA"):
                self._lora.add(x, linear, out)
        return out[None]

    def add_norm(self, update: Addends, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(residual.add_(update[0]), weight.shape, weight, eps)

    def attend(self, qkv: Addends, rotary: Tensor, cache: Tensor, heads: Heads) -> Tensor:
        with torch.profiler.record_function("attention"):
            split = qkv[0].unflatten(1, (-1, heads.size))
            rotated = rotate(split[:, : -heads.kv], rotary[self._positions])
            self._attention.store(rotated[:, heads.queries :], split[:, -heads.kv :], cache)
            return self._attention.attend(rotated[:, : heads.queries], cache).flatten(1)

    def activate(self, gate_up: Addends) -> Tensor:
        gate, up = gate_up[0].chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)


class TorchBackend:
    name = "torch"

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.drawn = torch.zeros(capacity.sequences, dtype=torch.int64, device=capacity.device)
        self.pool = torch.empty(capacity.pool_bytes, dtype=torch.uint8, device=capacity.device)

    def begin(self, batch: Batch, graph_rows: int | None = None) -> TorchStep:
        return TorchStep(batch, self._capacity, self.drawn, self.pool)

    def fits_graph(self, batch: Batch) -> bool:
        return False

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self._capacity.device)

    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.draw(logits, draws)
