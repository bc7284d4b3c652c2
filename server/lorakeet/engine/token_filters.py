"""What a sequence's own parameters do to single tokens: biases, bans and the set of allowed ones.

The arrays are built once and reused, so a step costs nothing that grows with the context.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakeet.engine.messages import SamplingParams
from lorakeet.engine.sequence import Sequence
from lorakeet.kernels.batch import Ints


class Biases(NamedTuple):
    token_ids: Ints
    values: NDArray[np.float32]


NO_BIASES = Biases(np.empty(0, np.int32), np.empty(0, np.float32))


def has_filters(params: SamplingParams) -> bool:
    return bool(params.logit_bias or params.min_tokens or params.bad_words or params.allowed_token_ids)


class TokenFilters:
    def __init__(self, sequence: Sequence) -> None:
        self._sequence, params = sequence, sequence.sampling
        self.bitmask = _bitmask(params.allowed_token_ids) if params.allowed_token_ids else None
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in params.bad_words:
            self._banned_after[word[:-1]].append(word[-1])
        self._biases = params.logit_bias | dict.fromkeys(self._banned_after.pop((), ()), -np.inf)
        self._prefix_lengths = sorted(set(map(len, self._banned_after)))
        self._last_bans: list[int] | None = None
        self._last = NO_BIASES

    def next_biases(self) -> Biases:
        """`logit_bias`, and -inf on what would end a bad word, or stop the answer before `min_tokens`."""
        sequence = self._sequence
        params, num_output_tokens = sequence.sampling, sequence.num_output_tokens
        bans = list(params.stop_token_ids) if num_output_tokens < params.min_tokens else []
        for length in self._prefix_lengths:
            if length <= num_output_tokens:
                bans += self._banned_after.get(tuple(sequence.token_ids[-length:]), ())
        if bans != self._last_bans:
            values = self._biases | dict.fromkeys(bans, -np.inf)
            self._last = Biases(np.fromiter(values, np.int32), np.fromiter(values.values(), np.float32))
            self._last_bans = bans
        return self._last


def _bitmask(token_ids: tuple[int, ...]) -> Ints:
    bits = np.zeros(max(token_ids) // 32 * 32 + 32, bool)
    bits[list(token_ids)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
