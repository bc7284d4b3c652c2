"""The embedding and the LM head.

They run outside the CUDA graphs, so that an adapter can replace or extend their tables at no cost to batches
without it. Each adapter that does so takes a few PyTorch operations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, distributed

from lorakeet.kernels.backend import Backend, ForwardOps
from lorakeet.kernels.batch import Batch, Ints
from lorakeet.kernels.packed import TableOverride, TensorRef, VocabOverride
from lorakeet.kernels.pytorch.matmul import matmul
from lorakeet.kernels.pytorch.tokens import look_up, resolve_token_ids
from lorakeet.models.decoder import Decoder


@dataclass(frozen=True)
class _Segment:
    """Consecutive rows whose adapter changes the embedding or the LM head."""

    rows: slice
    override: VocabOverride
    pool: Tensor
    address: int

    def tensor(self, ref: TensorRef | None) -> Tensor:
        assert ref
        return ref.view(self.pool, self.address)


class EmbeddingAndHead:
    def __init__(self, model: Decoder, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._embedding_scale = model.embedding_scale

    def embed(self, ops: ForwardOps, batch: Batch, out: Tensor) -> None:
        layout = self._model.layout
        ops.embed(self._model.embedding, layout.vocab.start, out)
        if segments := list(self._segments(batch, None)):
            uploaded = self._backend.upload(torch.from_numpy(batch.token_ids))
            token_ids = resolve_token_ids(uploaded, self._backend.sampled_tokens)
        for segment in segments:
            if shard := segment.override.embedding.share:
                out[segment.rows] = look_up(
                    segment.tensor(shard), token_ids[segment.rows] - layout.vocab.start
                )
        if layout.tp_size > 1:
            distributed.all_reduce(out)
        for segment in segments:
            _adapt_embedding(segment, segment.override.embedding, token_ids[segment.rows], out[segment.rows])
        if self._embedding_scale != 1:
            out *= self._embedding_scale

    def logits(self, hidden: Tensor, batch: Batch, rows: list[int] | None) -> Tensor:
        """Of some of the batch's rows, or of all. Tokens outside a row's own vocabulary get -inf.

        The row of an adapter with a classification head starts with the scores of its labels instead.
        """
        model, vocab_size = self._model, self._model.layout.spec.vocab_size
        if rows is not None:
            hidden = hidden[self._backend.upload(torch.tensor(rows))]
        segments = list(self._segments(batch, rows))
        shard = matmul(hidden, model.lm_head)
        for segment in segments:
            if saved := segment.override.head.share:
                torch.mm(hidden[segment.rows], segment.tensor(saved).T, out=shard[segment.rows])
        logits = model.gather_logits(shard)
        # Rounded up to 16, or the sampling kernels would be compiled again for another alignment.
        if added := -(-max([0, *(segment.override.size - vocab_size for segment in segments)]) // 16) * 16:
            logits = torch.nn.functional.pad(logits, (0, added))
        adapted = [
            self._adapt_logits(segment, hidden[segment.rows], logits[segment.rows]) for segment in segments
        ]
        if model.lm_head_bias is not None:
            logits[:, :vocab_size] += model.lm_head_bias
        self._scale_and_cap(logits)
        if added:
            logits[:, vocab_size:] = -torch.inf
        for segment, adapted_logits in zip(segments, adapted, strict=True):
            logits[segment.rows] = -torch.inf
            logits[segment.rows, : adapted_logits.shape[1]] = adapted_logits
        return logits

    def _adapt_logits(self, segment: _Segment, hidden: Tensor, base_logits: Tensor) -> Tensor:
        if segment.override.score:
            return hidden @ segment.tensor(segment.override.score).T
        head, size = segment.override.head, segment.override.size
        logits = base_logits[:, :size].clone()
        if head.tokens:
            logits.index_copy_(1, segment.tensor(head.tokens), hidden @ segment.tensor(head.rows).T)
        if head.a:
            logits.addmm_(hidden @ segment.tensor(head.a).T, segment.tensor(head.b).T, alpha=head.scale)
        if head.gain:
            logits *= segment.tensor(head.gain)
        if (bias := segment.tensor(head.bias) if head.bias else self._model.lm_head_bias) is not None:
            logits += bias[:size]
        return self._scale_and_cap(logits)

    def _scale_and_cap(self, logits: Tensor) -> Tensor:
        spec = self._model.layout.spec
        if spec.logit_divisor != 1:
            logits /= spec.logit_divisor
        cap = spec.logit_softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _segments(self, batch: Batch, rows: list[int] | None) -> Iterator[_Segment]:
        if not batch.vocab_overrides:
            return
        adapters: Ints = batch.row_adapters if rows is None else batch.row_adapters[rows]
        bounds = [0, *(np.flatnonzero(np.diff(adapters)) + 1).tolist(), len(adapters)]
        for start, end in pairwise(bounds):
            if override := batch.vocab_overrides.get(address := int(adapters[start])):
                yield _Segment(slice(start, end), override, self._backend.pool, address)


def _adapt_embedding(segment: _Segment, table: TableOverride, token_ids: Tensor, out: Tensor) -> None:
    if table.tokens:
        replaced = segment.tensor(table.tokens)
        indices = torch.searchsorted(replaced, token_ids).clamp_(max=len(replaced) - 1)
        out.copy_(
            torch.where((replaced[indices] == token_ids)[:, None], segment.tensor(table.rows)[indices], out)
        )
    if table.a:
        out.addmm_(look_up(segment.tensor(table.a), token_ids), segment.tensor(table.b).T, alpha=table.scale)
    if table.gain:
        out *= segment.tensor(table.gain)
