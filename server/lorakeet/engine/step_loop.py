"""Runs steps, one ahead of the host.

On a GPU, step n + 1 is started before the tokens of step n are read, and takes them from device memory. Its
own tokens are drawn after that reading, so penalties and grammars see a sequence's whole past at no cost.
A call ends with the reading, and the next begins with the draw, so tokens leave as soon as they are known.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lorakeet.engine.executor import Executor
from lorakeet.engine.grammar import GrammarError
from lorakeet.engine.messages import Event, Failed, Logprobs, Started, StepStats, Token
from lorakeet.engine.sampler import Sampler, SamplerOutput, Scores
from lorakeet.engine.scheduler import Chunk, describe
from lorakeet.engine.sequence import Sequence

_SCORED_ROWS = 256
"""A prompt's logits are made this many rows at a time: all at once would take gigabytes."""


@dataclass
class InFlightStep:
    sequences: list[Sequence]
    logits: torch.Tensor | None
    started: float
    prefill: bool
    lora: bool
    sampled_tokens: SamplerOutput | None = None
    landed: torch.cuda.Event | None = None


class StepLoop:
    def __init__(
        self, ranks: Executor, emit: Callable[[Event], None], end: Callable[[Sequence], None]
    ) -> None:
        self._ranks, self._emit, self._end = ranks, emit, end
        self._sampler = Sampler(ranks.first.backend)
        self._cuda = ranks.first.device.type == "cuda"
        self.overlap = self._cuda
        self._in_flight: InFlightStep | None = None
        self._last_landing = 0.0

    @property
    def busy(self) -> bool:
        return self._in_flight is not None

    def run(self, chunks: list[Chunk]) -> None:
        if not chunks:
            self._process_outputs()
            return
        started, batch = time.perf_counter(), describe(chunks)
        self._ranks.forward(batch)
        rows, sequences, row, prefill = [], [], 0, False
        for chunk in chunks:
            sequence, start, size = chunk
            if start < sequence.prompt_length:
                prefill = True
                if sequence.sampling.prompt_logprobs is not None:
                    self._score_prompt(chunk, row)
            row += size
            if start + size == sequence.length:
                rows.append(row - 1)
                sequences.append(sequence)
        logits = self._ranks.logits(None if len(rows) == row else rows) if rows else None
        self._process_outputs()
        self._in_flight = InFlightStep(sequences, logits, started, prefill, batch.has_adapter)
        if not self.overlap:
            self.sample()
            self._process_outputs()

    def sample(self) -> None:
        """For the step under way. The next one can be scheduled only after this."""
        if not (in_flight := self._in_flight):
            return
        if in_flight.logits is not None:
            in_flight.sampled_tokens, in_flight.logits = (
                self._sampler.sample(in_flight.logits, in_flight.sequences),
                None,
            )
        for place, sequence in enumerate(in_flight.sequences):
            sequence.drawing = place
        in_flight.landed = torch.cuda.current_stream().record_event() if self._cuda else None

    def _score_prompt(self, chunk: Chunk, first_row: int) -> None:
        sequence, start, size = chunk
        wanted = sequence.sampling.prompt_logprobs or 0
        # A preempted sequence computes its prompt again, but has those scores already.
        end = min(start + size, sequence.prompt_length - 1)
        for begin in range(max(start, len(sequence.prompt_logprobs)), end, _SCORED_ROWS):
            following = sequence.tokens[begin + 1 : min(begin + _SCORED_ROWS, end) + 1]
            row = first_row + begin - start
            logits = self._ranks.logits(list(range(row, row + len(following))))
            scores = Scores.of(logits, torch.tensor(following, device=logits.device), wanted)
            if self._cuda:
                torch.cuda.current_stream().synchronize()
            sequence.prompt_logprobs += scores.read([wanted] * len(following))

    def _process_outputs(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None:
            return
        if in_flight.landed:
            in_flight.landed.synchronize()
        now = time.perf_counter()
        seconds, self._last_landing = now - max(in_flight.started, self._last_landing), now
        self._emit(StepStats("prefill" if in_flight.prefill else "decode", in_flight.lora, seconds))
        for sequence, token, logprobs in in_flight.sampled_tokens.read() if in_flight.sampled_tokens else ():
            sequence.drawing = None
            if not sequence.ended:
                self._accept(sequence, token, logprobs)

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        sampling = sequence.sampling
        if not sequence.generated:
            queued = (sequence.first_scheduled or sequence.arrived) - sequence.arrived
            scores = None if sampling.prompt_logprobs is None else sequence.prompt_logprobs
            self._emit(Started(sequence.id, queued, sequence.cached_tokens, scores))
        sequence.tokens.append(token)
        try:
            if sequence.grammar:
                sequence.grammar.advance(token)
        except GrammarError as error:
            self._emit(Failed(sequence.id, "request", str(error)))
            self._end(sequence)
            return
        event = Token(sequence.id, token, None, logprobs)
        if token in sampling.stop_token_ids:
            event.finish = "stop"
        elif len(sequence.tokens) == sequence.max_length:
            event.finish = "length"
        self._emit(event)
        if event.finish:
            self._end(sequence)
