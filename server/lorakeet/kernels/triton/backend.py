"""The Triton back end: a batch's tables go to the device in one piece, and the kernels read them there."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.backend import Addends, Capacity, Draws, Heads, Linear
from lorakeet.kernels.batch import Batch, Ints
from lorakeet.kernels.triton import elementwise, lora, product, sampling
from lorakeet.kernels.triton.attention import PagedAttention
from lorakeet.kernels.triton.card import Card
from lorakeet.kernels.triton.lora import LoraWork
from lorakeet.kernels.triton.transfer import Transfers

JOBS_PER_ROW = 16
"""A graph has room for every row to bring its own adapter of 16 times lora.RANKS. More runs without one."""
DECODE_TILE, PREFILL_TILE = 16, 64


@dataclass(frozen=True)
class TritonStep:
    card: Card
    attention: PagedAttention
    drawn: Tensor
    tables: dict[str, Tensor]
    lora: LoraWork | None
    dtype: torch.dtype
    side: torch.cuda.Stream | None

    def embed(self, table: Tensor, first_token: int) -> Tensor:
        return elementwise.embed(self.tables["tokens"], self.drawn, table, first_token)

    def project(self, x: Tensor, linear: Linear) -> Addends:
        rows = max(1 << (len(x) - 1).bit_length(), 16)
        name = f"product/{rows}/{len(linear.weight)}x{x.shape[1]}" + ("/lora" if self.lora else "")
        if shape := self.card.shapes.get(name):
            return product.multiply(self.card, shape, x, linear, self.lora, self.tables.get("arrivals"))
        if self.lora and self.side and "side" in self.card.shapes:
            both = x.new_empty(2, len(x), len(linear.weight))
            main = torch.cuda.current_stream()
            self.side.wait_stream(main)
            with torch.cuda.stream(self.side):
                lora.shrink(self.card, self.lora, x, linear)
                lora.expand(self.card, self.lora, both[1], linear, add=False)
            torch.mm(x, linear.weight.T, out=both[0])
            main.wait_stream(self.side)
            return both
        if self.lora:
            lora.shrink(self.card, self.lora, x, linear)
        out = functional.linear(x, linear.weight, linear.bias)
        if self.lora:
            lora.expand(self.card, self.lora, out, linear)
        return out[None]

    def add_norm(self, update: Addends, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return elementwise.add_norm(self.card, update, residual, weight, eps)

    def attend(self, qkv: Addends, rotary: Tensor, cache: Tensor, heads: Heads) -> Tensor:
        tables = self.tables
        queries = elementwise.rotate_and_store(
            self.card, qkv, rotary, tables["positions"], tables["slots"], cache, heads
        )
        return self.attention.attend(
            queries, cache, tables["pages"], tables["extends"], tables["pieces"]
        ).flatten(1)

    def activate(self, gate_up: Addends) -> Tensor:
        return elementwise.activate(self.card, gate_up, self.dtype)


def padded(table: Ints, length: int | None, fill: int = 0) -> Ints:
    if length is None:
        return table
    whole = np.full((length, *table.shape[1:]), fill, np.int32)
    whole[: len(table)] = table
    return whole


class TritonBackend:
    name = "triton"

    def __init__(self, capacity: Capacity, card: Card | None = None) -> None:
        self._capacity = capacity
        self.card = card or Card.of(capacity.device)
        self.drawn = torch.zeros(capacity.sequences, dtype=torch.int64, device=capacity.device)
        self.pool = torch.empty(capacity.pool_bytes, dtype=torch.uint8, device=capacity.device)
        self._values = self.pool.view(capacity.dtype)
        self._attention = PagedAttention(self.card, capacity.heads, capacity.sequences, self._values)
        self._transfers = Transfers()
        self._side = torch.cuda.Stream() if self.pool.is_cuda else None
        pieces = capacity.sequences + self._attention.spare_pieces
        words = capacity.sequences * (8 + 4 * JOBS_PER_ROW) + 8 * pieces + capacity.pages + 4096
        self._graph_tables = torch.empty(words, dtype=torch.int32, device=capacity.device)
        self._graph_low = self._low(capacity.sequences * JOBS_PER_ROW, DECODE_TILE)

    def _low(self, jobs: int, rows: int) -> Tensor:
        items = max(3 * jobs, lora.shrink_programs(self.card, rows), 4 * self.card.multiprocessors)
        return self.pool.new_empty(items, rows, lora.RANKS.value, dtype=torch.float32)

    def fits_graph(self, batch: Batch) -> bool:
        slices = -(-batch.ranks // lora.RANKS.value)
        return batch.decodes == len(batch.counts) and slices.sum() <= JOBS_PER_ROW * batch.decodes

    def begin(self, batch: Batch, graph_rows: int | None = None) -> TritonStep:
        rows = graph_rows
        positions, slots = batch.places()
        tables = {
            "tokens": padded(batch.tokens, rows),
            "positions": padded(positions, rows),
            "slots": padded(slots, rows, -1),
            "extends": self._attention.extend_tiles(batch),
            "pieces": padded(
                self._attention.decode_pieces(batch), rows and rows + self._attention.spare_pieces
            ),
        }
        tile = DECODE_TILE if len(batch.tokens) <= max(self._capacity.sequences, 256) else PREFILL_TILE
        if batch.has_lora:
            tiles, jobs = lora.plan(batch, tile)
            tables["work"] = np.array([len(tiles), len(jobs)], np.int32)
            tables["tiles"] = padded(tiles, rows)
            tables["jobs"] = padded(jobs, rows and rows * JOBS_PER_ROW)
            tables["arrivals"] = np.zeros(self._capacity.modules, np.int32)
        # Last, since it alone changes its length from one replay of a graph to the next.
        tables["pages"] = batch.pages
        sent = self._send(tables, self._graph_tables if rows else None)
        work = None
        if batch.has_lora:
            low = self._graph_low if rows else self._low(len(tables["jobs"]), tile)
            work = LoraWork(sent["work"], sent["tiles"], sent["jobs"], low, self._values, tile)
        side = self._side if rows else None
        return TritonStep(self.card, self._attention, self.drawn, sent, work, self._capacity.dtype, side)

    def _send(self, tables: dict[str, Ints], room: Tensor | None) -> dict[str, Tensor]:
        """Each table starts on 16 bytes: Triton would compile a kernel again for another alignment."""
        bounds = np.cumsum([0, *(-(-table.size // 4) * 4 for table in tables.values())]).tolist()
        words = np.empty(bounds[-1], np.int32)
        for start, table in zip(bounds, tables.values(), strict=False):
            words[start : start + table.size] = table.ravel()
        source = torch.from_numpy(words)
        sent = self.upload(source) if room is None else self._transfers.copy(source, room[: len(words)])
        return {
            name: sent[start : start + table.size].view(table.shape)
            for start, (name, table) in zip(bounds, tables.items(), strict=False)
        }

    def upload(self, values: Tensor) -> Tensor:
        return self._transfers.copy(values, torch.empty_like(values, device=self._capacity.device))

    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.draw(logits, draws)
