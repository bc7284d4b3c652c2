"""Turns each sequence's sampling parameters into a back end's input. Nothing here waits for the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.engine.config import LogprobsMode
from lorakeet.engine.logprobs import LogprobsTensors
from lorakeet.engine.messages import MIN_TEMPERATURE, Logprobs
from lorakeet.engine.sequence import Sequence
from lorakeet.engine.token_counts import TokenCounts
from lorakeet.engine.token_filters import NO_BIASES, TokenFilters, has_filters
from lorakeet.kernels.backend import Backend
from lorakeet.kernels.batch import Ints
from lorakeet.kernels.pytorch.sampling import processed_logits
from lorakeet.kernels.sampling import SAMPLING_ROW, SamplingMetadata, SamplingRow

_SEED_MULTIPLIER = 0x9E3779B97F4A7C15
_FLOAT32 = np.finfo(np.float32)
_GREEDY = SamplingRow()


class SampledToken(NamedTuple):
    sequence: Sequence
    token_id: int
    logprobs: Logprobs | None
    scores: list[float] | None
    """A classification's result."""


@dataclass(frozen=True)
class SamplerOutput:
    """A step's tokens, which are still being copied to the host. Wait for the device before `read`."""

    sequences: list[Sequence | None]
    token_ids: Tensor
    with_logprobs: list[Sequence]
    logprobs: LogprobsTensors | None
    scores: dict[Sequence, Tensor]

    def read(self) -> list[SampledToken]:
        num_top = [sequence.sampling.logprobs or 0 for sequence in self.with_logprobs]
        logprobs = (
            dict(zip(self.with_logprobs, self.logprobs.read(num_top), strict=True)) if self.logprobs else {}
        )
        scores = {sequence: values.tolist() for sequence, values in self.scores.items()}
        rows = zip(self.sequences, self.token_ids.tolist(), strict=True)
        return [
            SampledToken(sequence, token_id, logprobs.get(sequence), scores.get(sequence))
            for sequence, token_id in rows
            if sequence
        ]


class Sampler:
    def __init__(
        self, backend: Backend, max_num_seqs: int, vocab_size: int, logprobs_mode: LogprobsMode
    ) -> None:
        self._backend = backend
        self._token_counts = TokenCounts(backend, max_num_seqs, vocab_size)
        self._filters: dict[Sequence, TokenFilters] = {}
        self._reports_processed = logprobs_mode.startswith("processed")
        self._normalizes = logprobs_mode.endswith("logprobs")

    def sample(
        self, logits: Tensor, sequences: list[Sequence | None], grammars: Mapping[Sequence, Ints]
    ) -> SamplerOutput:
        """`sequences` has one for each row of the logits, or None where the row's token is not wanted.

        `grammars` has the bitmasks of those with a grammar.
        """
        self._token_counts.widen(logits.shape[1])
        metadata = self._metadata(sequences, grammars, logits.shape[1])
        rows = {row: one for row, one in enumerate(sequences) if one and one.sampling.logprobs is not None}
        # Before sampling, which adds the new tokens to the counts.
        processed = (
            processed_logits(logits, list(rows), metadata, self._token_counts.table, self._backend.upload)
            if rows and self._reports_processed
            else None
        )
        token_ids = self._backend.sample(logits, metadata, self._token_counts.table)
        logprobs = None
        if rows:
            indices = self._backend.upload(torch.tensor(list(rows)))
            logprobs = LogprobsTensors.compute(
                logits[indices] if processed is None else processed,
                token_ids[indices],
                num_top=max(sequence.sampling.logprobs or 0 for sequence in rows.values()),
                normalize=self._normalizes,
            )
        # A classifier's scores stand in its row of the logits.
        scores = {
            one: _to_host(logits[row, : one.adapter.metadata.num_labels])
            for row, one in enumerate(sequences)
            if one and one.sampling.classify and one.adapter
        }
        return SamplerOutput(sequences, _to_host(token_ids), list(rows.values()), logprobs, scores)

    def score_prompt(self, logits: Tensor, next_tokens: Tensor, num_top: int) -> LogprobsTensors:
        """A prompt is not sampled, so its values are raw in every mode."""
        return LogprobsTensors.compute(
            logits, next_tokens, num_top, normalize=self._normalizes, with_ranks=True
        )

    def release(self, sequence: Sequence) -> None:
        self._token_counts.release(sequence)
        self._filters.pop(sequence, None)

    def _metadata(
        self, sequences: list[Sequence | None], grammars: Mapping[Sequence, Ints], vocab_size: int
    ) -> SamplingMetadata:
        rows, biases, num_biases = [], [NO_BIASES], 0
        bitmasks: list[Ints] = []
        for sequence in sequences:
            if sequence is None:
                rows.append(_GREEDY)
                continue
            bias_start = bias_end = 0
            bitmask, bitmask_row = grammars.get(sequence), -1
            if has_filters(sequence.sampling):
                filters = self._filters.get(sequence) or self._filters.setdefault(
                    sequence, TokenFilters(sequence)
                )
                bitmask = _intersect(bitmask, filters.bitmask)
                if len((own := filters.next_biases()).token_ids):
                    biases.append(own)
                    bias_start, bias_end = num_biases, (num_biases := num_biases + len(own.token_ids))
            if bitmask is not None:
                bitmask_row = len(bitmasks)
                bitmasks.append(bitmask)
            rows.append(self._row(sequence, vocab_size, bitmask_row, bias_start, bias_end))
        # The bitmasks differ in length, as with adapters that add tokens. Missing words forbid their tokens.
        stacked = np.zeros((len(bitmasks), -(-vocab_size // 32)), np.int32)
        for target, words in zip(stacked, bitmasks, strict=True):
            target[: len(words)] = words[: len(target)]
        return SamplingMetadata(
            rows=np.array(rows, SAMPLING_ROW),
            bias_token_ids=np.concatenate([own.token_ids for own in biases]),
            bias_values=np.concatenate([own.values for own in biases]),
            bitmasks=stacked,
        )

    def _row(
        self, sequence: Sequence, vocab_size: int, bitmask_row: int, bias_start: int, bias_end: int
    ) -> SamplingRow:
        params = sequence.sampling
        has_penalty = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        is_greedy = params.temperature < MIN_TEMPERATURE
        if is_greedy and not has_penalty and bitmask_row < 0 and bias_start == bias_end:
            return _GREEDY
        return SamplingRow(
            # Each token has its own seed, so that it depends on neither the batch nor preemption.
            seed=hash((sequence.seed * _SEED_MULTIPLIER, sequence.num_output_tokens)),
            temperature=0.0 if is_greedy else min(params.temperature, float(_FLOAT32.max)),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=min(max(params.repetition_penalty, float(_FLOAT32.tiny)), float(_FLOAT32.max)),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            top_k=params.top_k if params.top_k < vocab_size else 0,
            counts_row=self._token_counts.row_of(sequence) if has_penalty else -1,
            bitmask_row=bitmask_row,
            bias_start=bias_start,
            bias_end=bias_end,
        )


def _intersect(first: Ints | None, second: Ints | None) -> Ints | None:
    if first is None or second is None:
        return second if first is None else first
    return first[: len(second)] & second[: len(first)]


def _to_host(values: Tensor) -> Tensor:
    return values.to("cpu", non_blocking=True, copy=True)
