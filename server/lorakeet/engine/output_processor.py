"""Turns a step's sampled tokens into events, and finishes the sequences that they end."""

from collections.abc import Callable

from lorakeet.engine.messages import Event, Failed, Scores, Started, Token
from lorakeet.engine.sampler import SampledToken
from lorakeet.engine.sequence import Sequence, SequenceStatus
from lorakeet.engine.structured_outputs import StructuredOutputs
from lorakeet.kernels.sampling import INVALID_TOKEN


class OutputProcessor:
    def __init__(
        self,
        structured_outputs: StructuredOutputs,
        emit: Callable[[Event], None],
        finish: Callable[[Sequence], None],
    ) -> None:
        self._structured_outputs, self._emit, self._finish = structured_outputs, emit, finish

    def process(self, sampled: list[SampledToken]) -> None:
        for token in sampled:
            sequence, token_id = token.sequence, token.token_id
            sequence.pending_token_index = None
            if sequence.status is SequenceStatus.FINISHED:
                continue
            if token_id == INVALID_TOKEN:
                self._emit(
                    Failed(sequence.id, "engine", "the model's logits for this request are NaN or infinite")
                )
                self._finish(sequence)
                continue
            if not sequence.num_output_tokens:
                self._emit(_started(sequence))
            if token.scores is not None:
                self._emit(Scores(sequence.id, token.scores))
                self._finish(sequence)
                continue
            sequence.token_ids.append(token_id)
            event = Token(sequence.id, token_id, None, token.logprobs)
            if token_id in sequence.sampling.stop_token_ids:
                event.finish = "stop"
            elif len(sequence.token_ids) == sequence.max_len:
                event.finish = "length"
            self._emit(event)
            if event.finish:
                self._finish(sequence)
        self._structured_outputs.advance([token.sequence for token in sampled])


def _started(sequence: Sequence) -> Started:
    assert sequence.first_scheduled_time is not None
    return Started(
        id=sequence.id,
        queue_seconds=sequence.first_scheduled_time - sequence.arrival_time,
        cached_tokens=sequence.num_cached_tokens,
        prompt_logprobs=None if sequence.sampling.prompt_logprobs is None else sequence.prompt_logprobs,
    )
