"""Ties the grammar workers of `structured` to the scheduler. Importing this loads no torch.

The workers compute a sequence's next bitmask while the model runs. A sequence whose bitmask is late is paused
and misses steps until it is ready, so one costly grammar never holds up the batch.
"""

import time
from collections.abc import Callable

from lorakeet.engine.scheduler import Scheduler
from lorakeet.engine.sequence import Sequence, SequenceStatus
from lorakeet.engine.structured.manager import GrammarManager
from lorakeet.kernels.batch import Ints

GRACE_SECONDS = 0.003
"""How long a step waits for bitmasks once its logits are ready, before it pauses their sequences."""
_POLL_SECONDS = 0.0002


class StructuredOutputs:
    def __init__(
        self, grammars: GrammarManager, scheduler: Scheduler, fail: Callable[[Sequence, str], None]
    ) -> None:
        self._grammars, self._scheduler, self._fail = grammars, scheduler, fail
        self._sequences: dict[int, Sequence] = {}
        self._computing: set[Sequence] = set()
        """Those whose next bitmask is not ready."""

    @property
    def busy(self) -> bool:
        return bool(self._computing)

    def add(self, sequence: Sequence, grammar: str, vocab_size: int) -> None:
        """The sequence joins the scheduler's queue once its first bitmask is ready."""
        sequence.status = SequenceStatus.WAITING_FOR_GRAMMAR
        self._sequences[sequence.id] = sequence
        self._computing.add(sequence)
        folder = sequence.adapter.folder if sequence.adapter else None
        self._grammars.add(sequence.id, grammar, folder, vocab_size, sequence.sampling.stop_token_ids)

    def advance(self, sequences: list[Sequence]) -> None:
        """Starts the next bitmask of those that have a grammar, from their last token."""
        if self._sequences and (constrained := [one for one in sequences if one.id in self._sequences]):
            self._computing.update(constrained)
            self._grammars.advance({sequence.id: sequence.token_ids[-1] for sequence in constrained})

    def remove(self, sequence: Sequence) -> None:
        if self._sequences.pop(sequence.id, None):
            self._computing.discard(sequence)
            self._grammars.remove(sequence.id)

    def poll(self, timeout: float = 0.0) -> None:
        for request_id, error in self._grammars.poll(timeout):
            if (sequence := self._sequences.get(request_id)) is None:
                continue
            self._computing.discard(sequence)
            if error is not None:
                self._fail(sequence, error)
            elif sequence.status is SequenceStatus.WAITING_FOR_GRAMMAR:
                self._scheduler.add(sequence)
            elif sequence.status is SequenceStatus.PAUSED:
                self._scheduler.resume(sequence)

    def bitmasks(
        self, sequences: list[Sequence], logits_are_ready: Callable[[], bool]
    ) -> dict[Sequence, Ints]:
        """For those of a step's sequences that have a grammar. Any whose bitmask comes too late is paused."""
        if not self._sequences:
            return {}
        self.poll()
        deadline = time.perf_counter() + GRACE_SECONDS
        while not self._computing.isdisjoint(sequences) and time.perf_counter() < deadline:
            self.poll(_POLL_SECONDS)
            if not logits_are_ready():
                deadline = time.perf_counter() + GRACE_SECONDS
        for sequence in self._computing.intersection(sequences):
            self._scheduler.pause(sequence)
        ready = (one for one in sequences if one.id in self._sequences and one not in self._computing)
        return {sequence: self._grammars.bitmask(sequence.id) for sequence in ready}

    def close(self) -> None:
        self._grammars.close()
