"""Cuts a batch into the work of the two attention kernels, and launches them."""

import numpy as np
import triton
from torch import Tensor

from lorakeet.kernels.backend import AttentionHeads
from lorakeet.kernels.batch import Batch, Ints, spread, starts
from lorakeet.kernels.triton.attention import attention_decode, attention_prefill
from lorakeet.kernels.triton.gpu import Gpu

_MERGED_NUMBERS = 8192
"""What the merging program takes in at a time."""


def size_class(heads: AttentionHeads) -> int:
    return next((size for size in (96, 128, 256) if heads.head_dim <= size), 576)


def _sizes(heads: AttentionHeads, width: int) -> tuple[float, ...]:
    tail = triton.next_power_of_2(max(heads.head_dim - min(heads.v_head_dim, width), 16))
    return (
        heads.scale,
        heads.num_heads,
        heads.num_kv_heads,
        heads.head_dim,
        heads.v_head_dim,
        width,
        tail,
        heads.softcap,
    )


class PagedAttention:
    def __init__(self, gpu: Gpu, heads: AttentionHeads, sequences: int, like: Tensor) -> None:
        self._gpu, self._heads = gpu, heads
        width = triton.next_power_of_2(max(heads.v_head_dim, 16))
        # Decode waits for memory, so padding costs it little. Extend pays for every number of a tile.
        split = not heads.latent_dim and 64 < heads.head_dim <= width * 3 // 4
        self._decode_sizes, self._extend_sizes = _sizes(heads, width), _sizes(heads, width // (1 + split))
        self._extend, self._decode = (
            gpu.shape(f"{kernel}/{size_class(heads)}").shrunk(like.element_size() // 2, "rows", "columns")
            for kernel in ("extend", "decode")
        )
        sharing = heads.num_heads // heads.num_kv_heads
        group = max(size for size in range(1, self._decode.rows + 1) if sharing % size == 0)
        self._groups, padded = heads.num_heads // group, triton.next_power_of_2(group)
        self._merged = max(_MERGED_NUMBERS // (padded * width), 1)
        self._tiling = self._decode.rows, self._decode.columns, group, padded, self._merged
        self.spare_pieces: int = triton.cdiv(gpu.programs(self._decode), self._groups)
        """A batch has at most this many more pieces than decoding sequences."""
        most = sequences + self.spare_pieces
        self._scratch = (
            like.new_empty(most, heads.num_heads, heads.v_head_dim).float(),
            like.new_empty(most, heads.num_heads).float(),
            like.new_zeros(sequences, self._groups).int(),
        )

    def prefill_tiles(self, batch: Batch) -> Ints:
        """[tiles, 4]: first row, rows, first position, first page. The longest work comes first."""
        if batch.num_decodes == len(batch.query_lens):
            return np.empty((0, 4), np.int32)
        size = self._extend.rows
        owners, places = spread(-(-batch.query_lens[batch.num_decodes :] // size))
        owners, skipped = owners + batch.num_decodes, places * size
        positions = batch.context_lens[owners] + skipped
        counts = np.minimum(batch.query_lens[owners] - skipped, size)
        tiles: Ints = np.stack(
            [batch.query_starts[owners] + skipped, counts, positions, batch.first_pages[owners]], 1
        )
        return tiles[np.argsort(-positions, kind="stable")]

    def decode_pieces(self, batch: Batch, window: int) -> Ints:
        """[pieces, 8]: row, first page, begin, end, the sequence's first piece, its pieces.

        Each sequence gets its share of enough pieces to fill the card, by its length; but not so many that
        merging them takes longer than making them.
        """
        lengths, size = batch.seq_lens[: batch.num_decodes], self._decode.columns
        earliest = np.maximum(lengths - window, 0) if window else np.zeros_like(lengths)
        blocks = -((earliest - lengths) // size)
        most = np.minimum(blocks, np.ceil(np.sqrt(blocks * self._merged)))
        shares = np.clip(blocks * self.spare_pieces // max(blocks.sum(), 1), 1, most).astype(np.int32)
        rows, places = spread(shares)
        begins, ends = (
            earliest[rows] + blocks[rows] * place // shares[rows] * size for place in (places, places + 1)
        )
        columns = [rows, batch.first_pages[rows], begins, np.minimum(ends, lengths[rows])]
        return np.stack([*columns, starts(shares)[rows], shares[rows], rows, rows], 1)

    def attend(
        self, queries: Tensor, tails: Tensor | None, cache: Tensor, window: int, tables: dict[str, Tensor]
    ) -> Tensor:
        heads, out = self._heads, queries.new_empty(queries.shape)
        common = (tables["pages"], queries, tails, cache[0], cache[-1], out)
        if len(pieces := tables[f"pieces/{window}"]):
            self._gpu.launch(
                *(attention_decode, len(pieces) * self._groups, pieces, *self._scratch, *common),
                *(*self._decode_sizes, *self._tiling),
                shape=self._decode,
            )
        if len(tiles := tables["extends"]):
            self._gpu.launch(
                *(attention_prefill, len(tiles) * heads.num_heads, tiles, *common),
                *(*self._extend_sizes, self._extend.rows, self._extend.columns, window),
                shape=self._extend,
            )
        return out
