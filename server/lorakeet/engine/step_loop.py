"""Overlapped scheduling: the host prepares the next step while the GPU runs this one.

                         `sample`       `advance`
    one `Engine.step`:   sample n       schedule and launch forward n + 1, then read the tokens of n
    the next call:       sample n + 1   schedule and launch forward n + 2, then read the tokens of n + 1

The forward pass of step n + 1 is launched before the tokens of step n have been read, and takes them from
device memory. So the GPU always has a step queued. Its sampling is launched only in the next call, after they
have been read, so grammars and `min_tokens` see a sequence's whole past. A sequence that stops at a token has
by then been run for one more, which is discarded.

On a CPU there is nothing to overlap, and each call runs one step to its end.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from lorakeet.engine.batch_builder import build_batch, in_batch_order
from lorakeet.engine.executor import Executor
from lorakeet.engine.messages import Event, StepStats
from lorakeet.engine.output_processor import OutputProcessor
from lorakeet.engine.sampler import Sampler, SamplerOutput
from lorakeet.engine.scheduler import ScheduledChunk, Scheduler
from lorakeet.engine.sequence import Sequence, SequenceStatus
from lorakeet.engine.structured_outputs import StructuredOutputs

_PROMPT_LOGITS_ROWS = 256
"""A prompt's logits are computed this many rows at a time: all at once they would take gigabytes."""


@dataclass(kw_only=True)
class InFlightStep:
    """A step that has been launched, and whose tokens the host has not read."""

    sequences: list[Sequence]
    """One for each row of the logits. A prompt's chunks before its last have none."""
    logits: torch.Tensor | None
    start_time: float
    is_prefill: bool
    has_lora: bool
    done: torch.cuda.Event | None
    """On a GPU: recorded after the last work that has been launched for this step."""
    output: SamplerOutput | None = None


class StepLoop:
    def __init__(
        self,
        *,
        scheduler: Scheduler,
        executor: Executor,
        sampler: Sampler,
        structured_outputs: StructuredOutputs,
        output_processor: OutputProcessor,
        emit: Callable[[Event], None],
    ) -> None:
        self._scheduler, self._executor, self._sampler = scheduler, executor, sampler
        self._structured_outputs, self._output_processor, self._emit = (
            structured_outputs,
            output_processor,
            emit,
        )
        self._is_cuda = executor.runner.device.type == "cuda"
        self.overlap = self._is_cuda
        self._in_flight: InFlightStep | None = None
        self._last_end_time = 0.0

    @property
    def busy(self) -> bool:
        return self._in_flight is not None

    def sample(self) -> None:
        """Launches the sampling of the step in flight, and the copy of its tokens to the host."""
        if self._in_flight:
            self._sample(self._in_flight)

    def advance(self) -> bool:
        """Follows `sample`. Returns whether a forward pass was launched."""
        previous, chunks = self._in_flight, self._scheduler.schedule()
        self._in_flight = self._forward(in_batch_order(chunks)) if chunks else None
        if previous:
            self._process_outputs(previous)
        if self._in_flight and not self.overlap:
            self._sample(self._in_flight)
            self._process_outputs(self._in_flight)
            self._in_flight = None
        return bool(chunks)

    def _forward(self, chunks: list[ScheduledChunk]) -> InFlightStep:
        start_time, batch = time.perf_counter(), build_batch(chunks)
        all_logits = batch.has_prefill and any(
            chunk.sequence.sampling.prompt_logprobs is not None for chunk in chunks
        )
        self._executor.forward(batch, all_logits)
        last_rows, sequences, num_rows, is_prefill = [], [], 0, False
        for chunk in chunks:
            sequence, start, size = chunk
            if start < sequence.num_prompt_tokens:
                is_prefill = True
                if sequence.sampling.prompt_logprobs is not None:
                    self._compute_prompt_logprobs(chunk, first_row=num_rows)
            num_rows += size
            if start + size == sequence.num_tokens:
                last_rows.append(num_rows - 1)
                sequences.append(sequence)
        logits = (
            self._executor.logits(None if len(last_rows) == num_rows else last_rows) if last_rows else None
        )
        return InFlightStep(
            sequences=sequences,
            logits=logits,
            start_time=start_time,
            is_prefill=is_prefill,
            has_lora=batch.has_adapter,
            done=self._record_event(),
        )

    def _sample(self, step: InFlightStep) -> None:
        if step.logits is None:
            return
        bitmasks = self._structured_outputs.bitmasks(
            step.sequences, step.done.query if step.done else lambda: True
        )
        # Since its forward pass, a sequence may have finished, been aborted, or been paused.
        sequences = [one if one.status is SequenceStatus.RUNNING else None for one in step.sequences]
        step.output, step.logits = self._sampler.sample(step.logits, sequences, bitmasks), None
        step.done = self._record_event()
        for index, sequence in enumerate(sequences):
            if sequence:
                sequence.pending_token_index = index

    def _process_outputs(self, step: InFlightStep) -> None:
        if step.done:
            step.done.synchronize()
        now = time.perf_counter()
        seconds, self._last_end_time = now - max(step.start_time, self._last_end_time), now
        self._emit(StepStats("prefill" if step.is_prefill else "decode", step.has_lora, seconds))
        if step.output:
            self._output_processor.process(step.output.read())

    def _compute_prompt_logprobs(self, chunk: ScheduledChunk, first_row: int) -> None:
        sequence, start, size = chunk
        num_top, end = (
            sequence.sampling.prompt_logprobs or 0,
            min(start + size, sequence.num_prompt_tokens - 1),
        )
        # A preempted sequence computes its prompt again, but has some or all of these already.
        for first in range(max(start, len(sequence.prompt_logprobs)), end, _PROMPT_LOGITS_ROWS):
            next_tokens = sequence.token_ids[first + 1 : min(first + _PROMPT_LOGITS_ROWS, end) + 1]
            row = first_row + first - start
            logits = self._executor.logits(list(range(row, row + len(next_tokens))))
            logprobs = self._sampler.score_prompt(
                logits, torch.tensor(next_tokens, device=logits.device), num_top
            )
            if event := self._record_event():
                event.synchronize()
            sequence.prompt_logprobs += logprobs.read([num_top] * len(next_tokens))

    def _record_event(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self._is_cuda else None
