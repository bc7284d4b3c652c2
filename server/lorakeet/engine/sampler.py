"""Samples a step's tokens, with their log-probabilities. Nothing here waits for the device."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor

from lorakeet.engine.config import LogprobsMode
from lorakeet.engine.logprobs import LogprobsTensors
from lorakeet.engine.messages import Logprobs
from lorakeet.engine.sampling_metadata import SamplingMetadataBuilder
from lorakeet.engine.sequence import Sequence
from lorakeet.engine.token_counts import TokenCounts
from lorakeet.kernels.backend import Backend
from lorakeet.kernels.batch import Ints
from lorakeet.kernels.pytorch.sampling import processed_logits


class SampledToken(msgspec.Struct):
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
        self._metadata = SamplingMetadataBuilder(self._token_counts)
        self._reports_processed = logprobs_mode.startswith("processed")
        self._normalizes = logprobs_mode.endswith("logprobs")

    def sample(
        self, logits: Tensor, sequences: list[Sequence | None], grammars: Mapping[Sequence, Ints]
    ) -> SamplerOutput:
        """`sequences` has one for each row of the logits, or None where the row's token is not wanted.

        `grammars` has the bitmasks of those with a grammar.
        """
        self._token_counts.widen(logits.shape[1])
        metadata = self._metadata.build(sequences, grammars, logits.shape[1])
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
        self._metadata.release(sequence)


def _to_host(values: Tensor) -> Tensor:
    return values.to("cpu", non_blocking=True, copy=True)
