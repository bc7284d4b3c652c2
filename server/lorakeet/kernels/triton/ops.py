"""A forward pass in Triton kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lorakeet.kernels.backend import (
    Activation,
    AttentionHeads,
    GraphKey,
    Groups,
    Linear,
    Norm,
    Partials,
    Routing,
)
from lorakeet.kernels.triton import elementwise, grouped, lora, matmul
from lorakeet.kernels.triton.adapter_table import RowAdapterTable
from lorakeet.kernels.triton.attention_launch import PagedAttention
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora import LoraWork
from lorakeet.kernels.triton.rotary import rotate_and_store, store_latent
from lorakeet.kernels.triton.routing import route, sort_into_groups


def _library_product(x: Tensor, linear: Linear, out: Tensor) -> None:
    if linear.bias is None:
        torch.mm(x, linear.weight.T, out=out)
    else:
        torch.addmm(linear.bias, x, linear.weight.T, out=out)


@dataclass(frozen=True)
class TritonOps:
    gpu: Gpu
    heads: AttentionHeads
    attention: PagedAttention
    sampled_tokens: Tensor
    tables: dict[str, Tensor]
    lora: LoraWork | None
    owners: RowAdapterTable
    graph: GraphKey | None
    side: torch.Stream

    def embed(self, table: Tensor, first_token: int, out: Tensor) -> None:
        elementwise.embed(self.gpu, self.tables["tokens"], self.sampled_tokens, table, first_token, out)

    def linear(self, x: Tensor, linear: Linear) -> Partials:
        gpu, graph = self.gpu, self.graph
        if graph and (shape := gpu.shapes.get(matmul.shape_name(gpu, graph, linear))):
            out = matmul.multiply(gpu, shape, graph, x, linear, self.lora)
        elif graph and self.lora:
            out = self._project_side_by_side(x, linear, self.lora)
        else:
            # Outside a graph, a second stream would cost the host more than it saves the card.
            out = x.new_empty(1, len(x), len(linear.weight))
            if self.lora:
                lora.shrink(gpu, self.lora, x, linear)
            _library_product(x, linear, out[0])
            if self.lora:
                lora.expand(gpu, self.lora, out, linear, add=True)
        return self.rescale(out, linear)

    def _project_side_by_side(self, x: Tensor, linear: Linear, work: LoraWork) -> Partials:
        both = x.new_empty(2, len(x), len(linear.weight))
        streams = torch.get_device_module("cuda" if x.is_cuda else "cpu")
        self.side.wait_stream(main := streams.current_stream())
        with streams.stream(self.side):
            lora.shrink(self.gpu, work, x, linear)
            lora.expand(self.gpu, work, both[1], linear, add=False)
        _library_product(x, linear, both[0])
        main.wait_stream(self.side)
        return both

    def grouped_linear(self, x: Tensor, linear: Linear, groups: Groups) -> Tensor:
        out = grouped.multiply(self.gpu, x, linear, groups)
        if self.lora:
            grouped.add_lora(self.gpu, self.lora, self.tables["adapters"], x, linear, groups, out)
        return out

    def rescale(self, partials: Partials, linear: Linear) -> Partials:
        if self.owners.adapters is None:
            return partials
        return elementwise.rescale(self.gpu, self.owners, partials, linear.module)

    def add_norm(
        self, updates: Sequence[Partials], residual: Tensor, norm: Norm, update_norm: Norm | None = None
    ) -> Tensor:
        return elementwise.add_norm(self.gpu, self.owners, updates, residual, norm, update_norm)

    def activate(self, partials: Partials, activation: Activation, weights: Tensor | None = None) -> Tensor:
        return elementwise.activate(self.gpu, partials, activation, weights)

    def attend(
        self, qkv: Partials, rotary: Tensor, cache: Tensor, window: int, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        queries = rotate_and_store(self.gpu, self.owners, qkv, rotary, self._places, cache, self.heads, norms)
        return self.attention.attend(queries, None, cache, window, self.tables).flatten(1)

    def store_latent(
        self, partials: Partials, rotary: Tensor, cache: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        return store_latent(self.gpu, self.owners, partials, rotary, self._places, cache, self.heads, norm)

    def attend_latent(self, queries: Tensor, rotated: Tensor, cache: Tensor) -> Tensor:
        return self.attention.attend(queries, rotated, cache, 0, self.tables)

    def route(self, logits: Partials, routing: Routing) -> tuple[Groups, Tensor]:
        return route(self.gpu, logits, self.tables["slots"], routing)

    @cached_property
    def by_head(self) -> Groups:
        slots = self.tables["slots"]
        heads = torch.arange(self.heads.num_heads, dtype=slots.dtype, device=slots.device)
        return sort_into_groups(self.gpu, heads.repeat(len(slots), 1), len(heads))

    @property
    def _places(self) -> tuple[Tensor, Tensor]:
        return self.tables["positions"], self.tables["slots"]
