"""From logits to tokens. Nothing here waits for the device until `SamplerOutput.read`."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorakeet.engine.messages import MIN_TEMPERATURE, Logprobs
from lorakeet.engine.sequence import Sequence
from lorakeet.kernels.backend import Backend, SamplingMetadata

_LEAST_LOGPROB = -9999.0
_GOLDEN = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class Scores:
    """Log-probabilities on their way to the host."""

    chosen: Tensor
    top_tokens: Tensor
    top: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, alternatives: int) -> "Scores":
        logprobs = logits.log_softmax(-1, dtype=torch.float32).nan_to_num_(_LEAST_LOGPROB, 0, _LEAST_LOGPROB)
        top, top_tokens = logprobs.topk(min(alternatives, logits.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        return cls(*(values.to("cpu", non_blocking=True) for values in (chosen, top_tokens, top)))

    def read(self, alternatives: list[int]) -> list[Logprobs]:
        rows = zip(
            self.chosen.tolist(), self.top_tokens.tolist(), self.top.tolist(), alternatives, strict=True
        )
        return [Logprobs(chosen, list(zip(ids[:n], top[:n], strict=True))) for chosen, ids, top, n in rows]


@dataclass(frozen=True)
class SamplerOutput:
    """A step's tokens on their way to the host."""

    sequences: list[Sequence]
    tokens: Tensor
    scored: list[Sequence]
    scores: Scores | None

    def read(self) -> list[tuple[Sequence, int, Logprobs | None]]:
        wanted = [sequence.sampling.logprobs or 0 for sequence in self.scored]
        scores = dict(zip(self.scored, self.scores.read(wanted), strict=True)) if self.scores else {}
        pairs = zip(self.sequences, self.tokens.tolist(), strict=True)
        return [(sequence, token, scores.get(sequence)) for sequence, token in pairs]


class Sampler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def sample(self, logits: Tensor, sequences: list[Sequence]) -> SamplerOutput:
        """Every earlier token of these sequences must have reached the host."""
        scored = [row for row, sequence in enumerate(sequences) if sequence.sampling.logprobs is not None]
        scored_rows = self._send(scored, torch.int64) if scored else None
        raw = logits[scored_rows] if scored_rows is not None else logits
        logits = self._mask(self._adjust(logits, sequences), sequences)
        if any(sequence.sampling.temperature >= MIN_TEMPERATURE for sequence in sequences):
            tokens = self._backend.sample(self._keep_top_k(logits, sequences), self._draws(sequences))
        else:
            tokens = logits.argmax(-1)
        self._backend.sampled_tokens[: len(sequences)] = tokens
        scores = None
        if scored_rows is not None:
            most = max(sequences[row].sampling.logprobs or 0 for row in scored)
            scores = Scores.of(raw, tokens[scored_rows], most)
        return SamplerOutput(
            sequences, tokens.to("cpu", non_blocking=True), [sequences[row] for row in scored], scores
        )

    def warm_up(self, logits: Tensor) -> None:
        """Adjusted logits are float32, which is another kernel."""
        ones = self._send([1], torch.float32)
        for dtype in logits.dtype, torch.float32:
            self._backend.sample(
                logits.to(dtype), SamplingMetadata(ones, ones, ones, self._send([0], torch.int64))
            )

    def _send(self, values: object, dtype: torch.dtype) -> Tensor:
        return self._backend.upload(torch.tensor(values, dtype=dtype))

    def _adjust(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """Penalties, biases and the ban on stopping early. They touch few tokens, so they go as a list."""
        places: list[int] = []
        changes: list[tuple[float, float]] = []
        for row, sequence in enumerate(sequences):
            if own := _changes(sequence):
                places += (row * logits.shape[1] + token for token in own)
                changes += own.values()
        if not places:
            return logits
        logits = logits.float()
        index = self._send(places, torch.int64)
        penalty, shift = self._send(changes, torch.float32).unbind(1)
        values = logits.view(-1)[index]
        values = torch.where(values > 0, values / penalty, values * penalty).nan_to_num_() + shift
        logits.view(-1).index_copy_(0, index, values)
        return logits

    def _mask(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        allowed = {
            row: sequence.grammar.allowed() for row, sequence in enumerate(sequences) if sequence.grammar
        }
        if allowed:
            rows = self._send(list(allowed), torch.int64)
            # Adapters with tokens of their own make the masks, and the logits, differ in width.
            masks = np.zeros((len(allowed), -(-logits.shape[1] // 32)), np.int32)
            for mask, own in zip(masks, allowed.values(), strict=True):
                mask[: len(own)] = own[: len(mask)]
            words = self._backend.upload(torch.from_numpy(masks))
            bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=words.device) & 1
            # What the grammar allows must outrank what it forbids, even a stop token that came too early.
            kept = logits[rows].clamp_(min=torch.finfo(logits.dtype).min)
            logits[rows] = kept.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
        return logits

    def _keep_top_k(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        limits = [sequence.sampling.top_k for sequence in sequences]
        limits = [limit if limit < logits.shape[1] else 0 for limit in limits]
        if not any(limits):
            return logits
        ks = self._send(limits, torch.int64)[:, None]
        least = logits.topk(max(limits)).values.gather(1, (ks - 1).clamp_(min=0))
        return logits.masked_fill_((logits < least) & (ks > 0), -torch.inf)

    def _draws(self, sequences: list[Sequence]) -> SamplingMetadata:
        settings = [sequence.sampling for sequence in sequences]
        # Each token has a seed of its own, so a draw depends on neither the batch nor preemption.
        seeds = [hash((sequence.seed * _GOLDEN, sequence.generated)) for sequence in sequences]
        return SamplingMetadata(
            self._send(
                [s.temperature if s.temperature >= MIN_TEMPERATURE else 0 for s in settings], torch.float32
            ),
            self._send([s.top_p for s in settings], torch.float32),
            self._send([s.min_p for s in settings], torch.float32),
            self._send(seeds, torch.int64),
        )


def _changes(sequence: Sequence) -> dict[int, tuple[float, float]] | None:
    """For each token whose logit changes: its repetition penalty, and what is added after that."""
    sampling = sequence.sampling
    too_early = sequence.generated < sampling.min_tokens
    counted = sampling.presence_penalty or sampling.frequency_penalty
    if not (too_early or counted or sampling.logit_bias or sampling.repetition_penalty != 1):
        return None
    shifts = dict(sampling.logit_bias)
    if counted:
        for token, count in Counter(sequence.tokens[sequence.prompt_length :]).items():
            shifts[token] = (
                shifts.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
            )
    if too_early:
        shifts |= dict.fromkeys(sampling.stop_token_ids, -np.inf)
    repeated = set(sequence.tokens) if sampling.repetition_penalty != 1 else set()
    changes = dict.fromkeys(repeated, (sampling.repetition_penalty, 0.0))
    for token, shift in shifts.items():
        changes[token] = (sampling.repetition_penalty if token in repeated else 1.0, shift)
    return changes
