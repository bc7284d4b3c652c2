"""Turns each sequence's sampling parameters into a back end's input. Nothing here waits for the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorakeet.engine.logprobs import LogprobsTensors
from lorakeet.engine.messages import MIN_TEMPERATURE, Logprobs
from lorakeet.engine.sequence import Sequence
from lorakeet.engine.token_counts import TokenCounts
from lorakeet.kernels.backend import Backend
from lorakeet.kernels.batch import Ints
from lorakeet.kernels.sampling import SAMPLING_ROW, SamplingMetadata, SamplingRow

_SEED_MULTIPLIER = 0x9E3779B97F4A7C15
_FLOAT32 = np.finfo(np.float32)
_GREEDY = SamplingRow()


class SampledToken(NamedTuple):
    sequence: Sequence
    token_id: int
    logprobs: Logprobs | None


@dataclass(frozen=True)
class SamplerOutput:
    """A step's tokens, which are still being copied to the host. Wait for the device before `read`."""

    sequences: list[Sequence | None]
    token_ids: Tensor
    with_logprobs: list[Sequence]
    logprobs: LogprobsTensors | None

    def read(self) -> list[SampledToken]:
        num_top = [sequence.sampling.logprobs or 0 for sequence in self.with_logprobs]
        logprobs = (
            dict(zip(self.with_logprobs, self.logprobs.read(num_top), strict=True)) if self.logprobs else {}
        )
        rows = zip(self.sequences, self.token_ids.tolist(), strict=True)
        return [
            SampledToken(sequence, token_id, logprobs.get(sequence))
            for sequence, token_id in rows
            if sequence
        ]


class _Biases(NamedTuple):
    token_ids: Ints
    values: NDArray[np.float32]
    bans_stop_tokens: bool


class Sampler:
    def __init__(self, backend: Backend, max_num_seqs: int, vocab_size: int) -> None:
        self._backend = backend
        self._token_counts = TokenCounts(backend, max_num_seqs, vocab_size)
        self._biases: dict[Sequence, _Biases] = {}

    def sample(
        self, logits: Tensor, sequences: list[Sequence | None], bitmasks: Mapping[Sequence, Ints]
    ) -> SamplerOutput:
        """`sequences` has one for each row of the logits, or None where the row's token is not wanted."""
        self._token_counts.widen(logits.shape[1])
        metadata = self._metadata(sequences, bitmasks, logits.shape[1])
        token_ids = self._backend.sample(logits, metadata, self._token_counts.table)
        rows = {row: one for row, one in enumerate(sequences) if one and one.sampling.logprobs is not None}
        logprobs = None
        if rows:
            indices = self._backend.upload(torch.tensor(list(rows)))
            num_top = max(sequence.sampling.logprobs or 0 for sequence in rows.values())
            logprobs = LogprobsTensors.compute(logits[indices], token_ids[indices], num_top)
        return SamplerOutput(
            sequences, token_ids.to("cpu", non_blocking=True, copy=True), list(rows.values()), logprobs
        )

    def release(self, sequence: Sequence) -> None:
        self._token_counts.release(sequence)
        self._biases.pop(sequence, None)

    def _metadata(
        self, sequences: list[Sequence | None], bitmasks: Mapping[Sequence, Ints], vocab_size: int
    ) -> SamplingMetadata:
        # Adapters with added tokens make the bitmasks differ in length. Missing words forbid their tokens.
        stacked = np.zeros((len(bitmasks), -(-vocab_size // 32)), np.int32)
        for target, bitmask in zip(stacked, bitmasks.values(), strict=True):
            target[: len(bitmask)] = bitmask[: len(target)]
        bitmask_rows = {sequence: row for row, sequence in enumerate(bitmasks)}
        rows, biases, num_biases = [], [_Biases(np.empty(0, np.int32), np.empty(0, np.float32), False)], 0
        for sequence in sequences:
            if sequence is None:
                rows.append(_GREEDY)
                continue
            bias_start = bias_end = 0
            if own := self._biases_of(sequence):
                biases.append(own)
                bias_start, bias_end = num_biases, (num_biases := num_biases + len(own.token_ids))
            rows.append(self._row(sequence, vocab_size, bitmask_rows.get(sequence, -1), bias_start, bias_end))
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

    def _biases_of(self, sequence: Sequence) -> _Biases | None:
        """`logit_bias`, and -inf on the stop tokens before `min_tokens`.

        The arrays are built once for each.
        """
        params = sequence.sampling
        bans_stop_tokens = sequence.num_output_tokens < params.min_tokens
        if not (params.logit_bias or bans_stop_tokens):
            return None
        biases = self._biases.get(sequence)
        if biases is None or biases.bans_stop_tokens != bans_stop_tokens:
            values = params.logit_bias | dict.fromkeys(
                params.stop_token_ids if bans_stop_tokens else (), -np.inf
            )
            biases = self._biases[sequence] = _Biases(
                np.fromiter(values, np.int32), np.fromiter(values.values(), np.float32), bans_stop_tokens
            )
        return biases
