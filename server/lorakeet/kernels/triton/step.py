"""A forward pass in Triton kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lorakeet.kernels.backend import Activation, Addends, Graph, Groups, Heads, Linear, Norm, Routing
from lorakeet.kernels.triton import elementwise, grouped, lora, product
from lorakeet.kernels.triton.attention_work import PagedAttention
from lorakeet.kernels.triton.card import Card
from lorakeet.kernels.triton.entries import Owners
from lorakeet.kernels.triton.lora import LoraWork
from lorakeet.kernels.triton.rotary import rotate_and_store, store_latent
from lorakeet.kernels.triton.routing import route, sort_into_groups


def _library_product(x: Tensor, linear: Linear, out: Tensor) -> None:
    if linear.bias is None:
        torch.mm(x, linear.weight.T, out=out)
    else:
        torch.addmm(linear.bias, x, linear.weight.T, out=out)


@dataclass(frozen=True)
class TritonStep:
    card: Card
    heads: Heads
    attention: PagedAttention
    drawn: Tensor
    tables: dict[str, Tensor]
    lora: LoraWork | None
    owners: Owners
    graph: Graph | None
    side: torch.Stream

    def embed(self, table: Tensor, first_token: int, out: Tensor) -> None:
        elementwise.embed(self.card, self.tables["tokens"], self.drawn, table, first_token, out)

    def project(self, x: Tensor, linear: Linear) -> Addends:
        card, graph = self.card, self.graph
        if graph and (shape := card.shapes.get(product.shape_name(card, graph, linear))):
            out = product.multiply(card, shape, graph, x, linear, self.lora)
        elif graph and self.lora:
            out = self._project_side_by_side(x, linear, self.lora)
        else:
            # Outside a graph, a second stream would cost the host more than it saves the card.
            out = x.new_empty(1, len(x), len(linear.weight))
            if self.lora:
                lora.shrink(card, self.lora, x, linear)
            _library_product(x, linear, out[0])
            if self.lora:
                lora.expand(card, self.lora, out, linear, add=True)
        return self.rescale(out, linear)

    def _project_side_by_side(self, x: Tensor, linear: Linear, work: LoraWork) -> Addends:
        both = x.new_empty(2, len(x), len(linear.weight))
        streams = torch.get_device_module("cuda" if x.is_cuda else "cpu")
        self.side.wait_stream(main := streams.current_stream())
        with streams.stream(self.side):
            lora.shrink(self.card, work, x, linear)
            lora.expand(self.card, work, both[1], linear, add=False)
        _library_product(x, linear, both[0])
        main.wait_stream(self.side)
        return both

    def project_groups(self, x: Tensor, linear: Linear, groups: Groups) -> Tensor:
        out = grouped.multiply(self.card, x, linear, groups)
        if self.lora:
            grouped.add_lora(self.card, self.lora, self.tables["adapters"], x, linear, groups, out)
        return out

    def rescale(self, product: Addends, linear: Linear) -> Addends:
        if self.owners.adapters is None:
            return product
        return elementwise.rescale(self.card, self.owners, product, linear.module)

    def add_norm(
        self, updates: Sequence[Addends], residual: Tensor, norm: Norm, update_norm: Norm | None = None
    ) -> Tensor:
        return elementwise.add_norm(self.card, self.owners, updates, residual, norm, update_norm)

    def activate(self, product: Addends, activation: Activation, weights: Tensor | None = None) -> Tensor:
        return elementwise.activate(self.card, product, activation, weights)

    def attend(
        self, qkv: Addends, rotary: Tensor, cache: Tensor, window: int, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        queries = rotate_and_store(
            self.card, self.owners, qkv, rotary, self._places, cache, self.heads, norms
        )
        return self.attention.attend(queries, None, cache, window, self.tables).flatten(1)

    def store_latent(
        self, product: Addends, rotary: Tensor, cache: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        return store_latent(self.card, self.owners, product, rotary, self._places, cache, self.heads, norm)

    def attend_latent(self, queries: Tensor, rotated: Tensor, cache: Tensor) -> Tensor:
        return self.attention.attend(queries, rotated, cache, 0, self.tables)

    def route(self, logits: Addends, routing: Routing) -> tuple[Groups, Tensor]:
        return route(self.card, logits, self.tables["slots"], routing)

    @cached_property
    def by_head(self) -> Groups:
        slots = self.tables["slots"]
        heads = torch.arange(self.heads.queries, dtype=slots.dtype, device=slots.device)
        return sort_into_groups(self.card, heads.repeat(len(slots), 1), len(heads))

    @property
    def _places(self) -> tuple[Tensor, Tensor]:
        return self.tables["positions"], self.tables["slots"]
