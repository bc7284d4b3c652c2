"""Turns each sequence's sampling parameters into a back end's input.

This runs for every sequence in every step. So a sequence's row is packed once, and a step writes only the
columns that change.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lorakeet.engine.messages import MIN_TEMPERATURE
from lorakeet.engine.sequence import Sequence
from lorakeet.engine.token_counts import TokenCounts
from lorakeet.engine.token_filters import NO_BIASES, TokenFilters, has_filters
from lorakeet.kernels.batch import Ints
from lorakeet.kernels.sampling import SAMPLING_ROW, SamplingMetadata, SamplingRow

_SEED_MULTIPLIER = 0x9E3779B97F4A7C15
_FLOAT32, _INT32 = np.finfo(np.float32), np.iinfo(np.int32)


@dataclass(frozen=True, slots=True)
class _Settings:
    """What stays the same in all of a sequence's steps."""

    row: bytes
    seed: int | None = None
    """None if it is greedy."""
    has_penalty: bool = False
    filters: TokenFilters | None = None


def _pack(row: SamplingRow) -> bytes:
    return np.array(row, SAMPLING_ROW).tobytes()


_GREEDY = _Settings(_pack(SamplingRow()))


class SamplingMetadataBuilder:
    def __init__(self, token_counts: TokenCounts) -> None:
        self._token_counts = token_counts
        self._settings: dict[Sequence, _Settings] = {}

    def build(
        self, sequences: list[Sequence | None], grammars: Mapping[Sequence, Ints], vocab_size: int
    ) -> SamplingMetadata:
        settings = [(self._settings.get(one) or self._add(one)) if one else _GREEDY for one in sequences]
        rows = np.frombuffer(bytearray().join([own.row for own in settings]), SAMPLING_ROW)
        rows["top_k"][rows["top_k"] >= vocab_size] = 0
        seeds, counts_rows, bitmask_rows = rows["seed"], rows["counts_row"], rows["bitmask_row"]
        bias_starts, bias_ends = rows["bias_start"], rows["bias_end"]
        biases, num_biases = [NO_BIASES], 0
        bitmasks: list[Ints] = []
        for index, (sequence, own) in enumerate(zip(sequences, settings, strict=True)):
            if sequence is None:
                continue
            if own.seed is not None:
                # Each token has its own seed, so that it depends on neither the batch nor preemption.
                seeds[index] = hash((own.seed, sequence.num_output_tokens))
            if own.has_penalty:
                counts_rows[index] = self._token_counts.row_of(sequence)
            bitmask = grammars.get(sequence)
            if own.filters:
                bitmask = _intersect(bitmask, own.filters.bitmask)
                biases.append(own.filters.next_biases())
                bias_starts[index] = num_biases
                bias_ends[index] = num_biases = num_biases + len(biases[-1].token_ids)
            if bitmask is not None:
                bitmask_rows[index] = len(bitmasks)
                bitmasks.append(bitmask)
        return SamplingMetadata(
            rows=rows,
            bias_token_ids=np.concatenate([own.token_ids for own in biases]),
            bias_values=np.concatenate([own.values for own in biases]),
            bitmasks=_stack(bitmasks, vocab_size),
        )

    def release(self, sequence: Sequence) -> None:
        self._settings.pop(sequence, None)

    def _add(self, sequence: Sequence) -> _Settings:
        return self._settings.setdefault(sequence, _settings_of(sequence))


def _settings_of(sequence: Sequence) -> _Settings:
    params = sequence.sampling
    is_greedy = params.temperature < MIN_TEMPERATURE
    row = SamplingRow(
        repetition_penalty=min(max(params.repetition_penalty, float(_FLOAT32.tiny)), float(_FLOAT32.max)),
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
    )
    if not is_greedy:
        row = row._replace(
            temperature=min(params.temperature, float(_FLOAT32.max)),
            top_p=params.top_p,
            min_p=params.min_p,
            top_k=min(params.top_k, _INT32.max),
        )
    return _Settings(
        row=_pack(row),
        seed=None if is_greedy else sequence.seed * _SEED_MULTIPLIER,
        has_penalty=bool(
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        ),
        filters=TokenFilters(sequence) if has_filters(params) else None,
    )


def _intersect(first: Ints | None, second: Ints | None) -> Ints | None:
    if first is None or second is None:
        return second if first is None else first
    return first[: len(second)] & second[: len(first)]


def _stack(bitmasks: list[Ints], vocab_size: int) -> Ints:
    """They differ in length, as with adapters that add tokens. Missing words forbid their tokens."""
    stacked = np.zeros((len(bitmasks), -(-vocab_size // 32)), np.int32)
    for target, words in zip(stacked, bitmasks, strict=True):
        target[: len(words)] = words[: len(target)]
    return stacked
