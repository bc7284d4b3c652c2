"""Runs steps, one ahead of the host.

On a GPU, step n + 1 is started before the tokens of step n are read, and takes them from device memory. Its
own tokens are drawn after that reading, so penalties and grammars see a sequence's whole past at no cost.
A call ends with the reading, and the next begins with the draw, so tokens leave as soon as they are known.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lorakeet.engine.grammar import GrammarError
from lorakeet.engine.messages import Event, Failed, Logprobs, Started, Stepped, Token
from lorakeet.engine.ranks import Ranks
from lorakeet.engine.sampler import Drawn, Sampler, Scores
from lorakeet.engine.scheduler import Chunk, describe
from lorakeet.engine.sequence import Sequence

_SCORED_ROWS = 256
"""A prompt's logits are made this many rows at a time: all at once would take gigabytes."""


@dataclass
class _Flight:
    sequences: list[Sequence]
    logits: torch.Tensor | None
    started: float
    prefill: bool
    lora: bool
    drawn: Drawn | None = None
    landed: torch.cuda.Event | None = None


class Stepper:
    def __init__(self, ranks: Ranks, emit: Callable[[Event], None], end: Callable[[Sequence], None]) -> None:
        self._ranks, self._emit, self._end = ranks, emit, end
        self._sampler = Sampler(ranks.first.backend)
        self._cuda = ranks.first.device.type == "cuda"
        self.runs_ahead = self._cuda
        self._flight: _Flight | None = None
        self._last_landing = 0.0

    @property
    def busy(self) -> bool:
        return self._flight is not None

    def run(self, chunks: list[Chunk]) -> None:
        if not chunks:
            self._land()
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
        self._land()
        self._flight = _Flight(sequences, logits, started, prefill, batch.has_adapter)
        if not self.runs_ahead:
            self.draw()
            self._land()

    def draw(self) -> None:
        """For the step under way. The next one can be scheduled only after this."""
        if not (flight := self._flight):
            return
        if flight.logits is not None:
            flight.drawn, flight.logits = self._sampler.draw(flight.logits, flight.sequences), None
        for place, sequence in enumerate(flight.sequences):
            sequence.drawing = place
        flight.landed = torch.cuda.current_stream().record_event() if self._cuda else None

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

    def _land(self) -> None:
        flight, self._flight = self._flight, None
        if flight is None:
            return
        if flight.landed:
            flight.landed.synchronize()
        now = time.perf_counter()
        seconds, self._last_landing = now - max(flight.started, self._last_landing), now
        self._emit(Stepped("prefill" if flight.prefill else "decode", flight.lora, seconds))
        for sequence, token, logprobs in flight.drawn.read() if flight.drawn else ():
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
