"""For the penalties, how often each token has occurred in each sequence. The counts live on the device.

A sequence's row is filled once, from its prompt. After that the sampling kernel adds each new token itself,
so a step costs the host nothing that grows with the context.
"""

import numpy as np
import torch

from lorakeet.engine.sequence import Sequence
from lorakeet.kernels.backend import Backend
from lorakeet.kernels.sampling import IN_OUTPUT, IN_PROMPT


def _padded_width(vocab_size: int) -> int:
    """A multiple of 16, so that the kernels are compiled for one alignment."""
    return -(-vocab_size // 16) * 16


class TokenCounts:
    def __init__(self, backend: Backend, max_num_seqs: int, vocab_size: int) -> None:
        self._backend = backend
        self.table = backend.pool.new_empty(max_num_seqs, _padded_width(vocab_size), dtype=torch.int32)
        self._rows: dict[Sequence, int] = {}
        self._free_rows = list(reversed(range(max_num_seqs)))

    def widen(self, vocab_size: int) -> None:
        """An adapter with added tokens makes the logits wider than the base model's."""
        if (missing := _padded_width(vocab_size) - self.table.shape[1]) > 0:
            self.table = torch.nn.functional.pad(self.table, (0, missing))

    def row_of(self, sequence: Sequence) -> int:
        """The sequence must be running, and have no pending token."""
        if (row := self._rows.get(sequence)) is None:
            if not self._free_rows:
                # Preempted sequences keep their rows until they are needed. The running ones always fit.
                self.release(next(other for other in self._rows if not other.block_tables))
            row = self._rows[sequence] = self._free_rows.pop()
            self._fill(row, sequence)
        return row

    def release(self, sequence: Sequence) -> None:
        if (row := self._rows.pop(sequence, None)) is not None:
            self._free_rows.append(row)

    def _fill(self, row: int, sequence: Sequence) -> None:
        token_ids = self._backend.upload(torch.from_numpy(np.array(sequence.token_ids, np.int64)))
        prompt, output = token_ids.split([sequence.num_prompt_tokens, sequence.num_output_tokens])
        counts = self.table[row].zero_().index_fill_(0, prompt, IN_PROMPT)
        if len(output):
            counts.index_add_(0, output, counts.new_full(output.shape, IN_OUTPUT))
