"""A request's sequences while the engine runs them.

Tokens are processed as they arrive, whether or not the caller reads. So a slow reader holds nothing in the
engine, and a busy front end sends fewer, longer chunks instead of falling behind.
"""

import asyncio
import functools
from collections import deque

from lorakeet.api import limits
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.choice import Choice
from lorakeet.api.inference.events import Delta, Usage
from lorakeet.api.inference.lifecycle import Lifecycle
from lorakeet.api.inference.preprocess import PreparedRequest, Prompt
from lorakeet.api.inference.request import GenerationRequest
from lorakeet.api.inference.sampling import listed_tokens
from lorakeet.engine.messages import Failed, Started, Token

# A large request reaches the engine in batches. Encoding and decoding it at once would pause every stream.
_BATCH_SEQUENCES = 128
_BATCH_TOKENS = 65536
_BATCH_INTERVAL_SECONDS = 0.005
_GRAMMAR_CHARACTERS_PER_TOKEN = 16
"""A grammar of this length costs about as much to send as a token."""


def token_bytes(logprobs: int | None) -> int:
    """The memory of one token of an answer, with this many alternatives."""
    return limits.TOKEN_BYTES + (0 if logprobs is None else (1 + logprobs) * limits.LOGPROB_BYTES)


def prompt_bytes(request: GenerationRequest, prompt: Prompt, number: int) -> int:
    """The memory of what the response says about a prompt, in its choice of this number."""
    logprobs = prompt.samplings[number].prompt_logprobs
    scores = 0 if logprobs is None else token_bytes(logprobs)
    return len(prompt.tokens) * (scores + request.return_token_ids * limits.PROMPT_ID_BYTES)


class RequestState:
    def __init__(self, lifecycle: Lifecycle, request: GenerationRequest, prepared: PreparedRequest) -> None:
        """Submits the sequences. It closes `lifecycle.held` once the engine has finished them all."""
        self.usage = Usage(prepared.prompt_tokens)
        self._lifecycle = lifecycle
        self._client = lifecycle.service.client
        self._call = lifecycle.call
        self._memory = lifecycle.memory
        self._request = request
        self._stream = request.options.stream
        self._output = prepared.output
        self._unsubmitted = deque(
            enumerate((prompt, number) for prompt in prepared.prompts for number in range(request.n))
        )
        self._running: set[int] = set()
        self._changed: dict[int, Choice] = {}
        self._last_token_at: dict[int, float] = {}
        self._failure: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._token_bytes = token_bytes(request.logprobs) * request.answer_copies

        tokenizer = lifecycle.target.text_config.tokenizer
        self._pieces = tokenizer.pieces
        if request.options.skip_special_tokens:
            markers = prepared.output.markers if prepared.output else frozenset()
            self._pieces = tokenizer.without_special(keep=markers)
        lifecycle.held.callback(self.abort)
        self._submit_batch()

    @property
    def ended(self) -> bool:
        """Whether every sequence has finished, and its output has been taken."""
        return not (self._running or self._unsubmitted or self._changed or self._failure)

    async def take(self) -> list[Delta]:
        """Waits for new output if the response is streamed, and otherwise for all of it."""
        if (self._running or self._unsubmitted) and not (self._changed and self._stream):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._failure:
            raise self._failure
        changed, self._changed = self._changed, {}
        return [choice.take() for choice in changed.values()]

    def abort(self) -> None:
        self._unsubmitted.clear()
        while self._running:
            self._client.abort(self._running.pop())

    def _submit_batch(self) -> None:
        sequences = tokens = 0
        while self._unsubmitted and sequences < _BATCH_SEQUENCES and tokens < _BATCH_TOKENS:
            index, (prompt, number) = self._unsubmitted.popleft()
            self._submit(index, prompt, number)
            sampling = prompt.samplings[number]
            sequences += 1
            tokens += len(prompt.tokens) + listed_tokens(sampling)
            tokens += len(sampling.grammar or "") // _GRAMMAR_CHARACTERS_PER_TOKEN
        if self._unsubmitted:
            asyncio.get_running_loop().call_later(_BATCH_INTERVAL_SECONDS, self._submit_batch)

    def _submit(self, index: int, prompt: Prompt, number: int) -> None:
        """`index` counts the request's choices, and `number` those of this prompt."""
        request = self._request
        command = self._lifecycle.command(prompt.tokens, prompt.samplings[number], request.options.cache_salt)
        choice = Choice(index, prompt, request, self._pieces, self.usage, self._output)
        self._client.generate(command, functools.partial(self._on_event, choice, prompt, number))
        self._running.add(command.id)

    def _on_event(self, choice: Choice, prompt: Prompt, number: int, event: Started | Token | Failed) -> None:
        if isinstance(event, Token):
            before, now = choice.tokens, self._client.last_event_at
            choice.add(event)
            self._call.token(now, self._last_token_at.get(event.id), choice.tokens - before)
            self._last_token_at[event.id] = now
            self._changed[choice.index] = choice
            if choice.finish:
                self._client.abort(event.id)  # The engine does not know of stop strings.
                self._running.remove(event.id)
            self._memory.add(self._token_bytes)
        elif isinstance(event, Started):
            self._on_started(choice, prompt, number, event)
            return
        else:
            self._failure = self._lifecycle.error_for(event)
            self.abort()
        in_engine = self._running or self._unsubmitted
        if not in_engine:
            self._lifecycle.held.close()
        if self._waiter and (self._stream or not in_engine):
            waiter, self._waiter = self._waiter, None
            if not waiter.cancelled():
                waiter.set_result(None)

    def _on_started(self, choice: Choice, prompt: Prompt, number: int, event: Started) -> None:
        # A prompt counts once in usage, however many choices it has.
        prompt_tokens = 0 if number else len(prompt.tokens)
        cached_tokens = min(event.cached_tokens, prompt_tokens)
        self.usage.cached_tokens += cached_tokens
        self._lifecycle.ticket.started = True
        self._call.started(prompt_tokens, cached_tokens, event.queue_seconds)
        if event.prompt_logprobs is not None:
            choice.score_prompt(event.prompt_logprobs)
        self._memory.add(prompt_bytes(self._request, prompt, number))
