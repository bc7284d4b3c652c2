"""The two ends of the model: tokens in, and logits out.

They stand outside the graphs, so that an adapter may replace or extend their tables at no cost to batches
without it. Those that do take a few PyTorch operations each.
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
from lorakeet.kernels.pytorch.tokens import look_up, resolve
from lorakeet.models.decoder import Decoder


@dataclass(frozen=True)
class _Run:
    """Rows with one adapter that has a vocabulary of its own."""

    rows: slice
    vocabulary: VocabOverride
    pool: Tensor
    address: int

    def view(self, place: TensorRef | None) -> Tensor:
        assert place
        return place.view(self.pool, self.address)


class EmbeddingAndHead:
    def __init__(self, model: Decoder, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._scale = model.embedding_scale

    def embed(self, step: ForwardOps, batch: Batch, out: Tensor) -> None:
        layout = self._model.layout
        step.embed(self._model.embedding, layout.vocab.start, out)
        if runs := list(self._runs(batch, None)):
            tokens = resolve(
                self._backend.upload(torch.from_numpy(batch.token_ids)), self._backend.sampled_tokens
            )
        for run in runs:
            if share := run.vocabulary.embedding.share:
                out[run.rows] = look_up(run.view(share), tokens[run.rows] - layout.vocab.start)
        if layout.tp_size > 1:
            distributed.all_reduce(out)
        for run in runs:
            _change_embedding(run, run.vocabulary.embedding, tokens[run.rows], out[run.rows])
        if self._scale != 1:
            out *= self._scale

    def logits(self, hidden: Tensor, batch: Batch, rows: list[int] | None) -> Tensor:
        """Of some of the batch's rows, or of all. A token that a row does not know has -inf."""
        model, spec = self._model, self._model.layout.spec
        if rows is not None:
            hidden = hidden[self._backend.upload(torch.tensor(rows))]
        runs = list(self._runs(batch, rows))
        share = hidden @ model.head.T
        for run in runs:
            if own := run.vocabulary.head.share:
                torch.mm(hidden[run.rows], run.view(own).T, out=share[run.rows])
        logits = model.gathered(share)
        # In sixteens, or the kernel that draws would be compiled again for another alignment.
        if added := -(-max([0, *(run.vocabulary.size - spec.vocab_size for run in runs)]) // 16) * 16:
            logits = torch.nn.functional.pad(logits, (0, added))
        changed = [self._own_logits(run, hidden[run.rows], logits[run.rows]) for run in runs]
        if model.head_bias is not None:
            logits[:, : spec.vocab_size] += model.head_bias
        self._cap(logits)
        if added:
            logits[:, spec.vocab_size :] = -torch.inf
        for run, own_logits in zip(runs, changed, strict=True):
            logits[run.rows] = -torch.inf
            logits[run.rows, : run.vocabulary.size] = own_logits
        return logits

    def _own_logits(self, run: _Run, hidden: Tensor, plain: Tensor) -> Tensor:
        head, size = run.vocabulary.head, run.vocabulary.size
        logits = plain[:, :size].clone()
        if head.tokens:
            logits.index_copy_(1, run.view(head.tokens), hidden @ run.view(head.rows).T)
        if head.a:
            logits.addmm_(hidden @ run.view(head.a).T, run.view(head.b).T, alpha=head.scale)
        if head.gain:
            logits *= run.view(head.gain)
        if (bias := run.view(head.bias) if head.bias else self._model.head_bias) is not None:
            logits += bias[:size]
        return self._cap(logits)

    def _cap(self, logits: Tensor) -> Tensor:
        cap = self._model.layout.spec.logit_softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _runs(self, batch: Batch, rows: list[int] | None) -> Iterator[_Run]:
        if not batch.vocabularies:
            return
        adapters: Ints = batch.row_adapters if rows is None else batch.row_adapters[rows]
        bounds = [0, *(np.flatnonzero(np.diff(adapters)) + 1).tolist(), len(adapters)]
        for start, end in pairwise(bounds):
            if vocabulary := batch.vocabularies.get(address := int(adapters[start])):
                yield _Run(slice(start, end), vocabulary, self._backend.pool, address)


def _change_embedding(run: _Run, table: TableOverride, tokens: Tensor, out: Tensor) -> None:
    if table.tokens:
        own = run.view(table.tokens)
        places = torch.searchsorted(own, tokens).clamp_(max=len(own) - 1)
        out.copy_(torch.where((own[places] == tokens)[:, None], run.view(table.rows)[places], out))
    if table.a:
        out.addmm_(look_up(run.view(table.a), tokens), run.view(table.b).T, alpha=table.scale)
    if table.gain:
        out *= run.view(table.gain)
