"""A request's sequences while the engine runs them.

Tokens are processed as they arrive, whether or not the caller reads. So a slow reader holds nothing in the
engine, and a busy front end sends fewer, longer chunks instead of falling behind.
"""

import asyncio
import functools
from collections import deque
from collections.abc import Callable

from lorakeet.api import limits
from lorakeet.api.admission import MemoryBudget, Ticket
from lorakeet.api.bodies import Generation
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.choice import Choice, Delta
from lorakeet.api.inference.preprocess import PreparedRequest, Prompt
from lorakeet.api.metrics.serving import RequestMetrics
from lorakeet.api.service import ResolvedModel
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import Failed, Generate, Started, Token

# A large request reaches the engine in batches. Encoding and decoding it at once would pause every stream.
_BATCH_SEQUENCES = 128
_BATCH_TOKENS = 65536
_BATCH_INTERVAL_SECONDS = 0.005
_GRAMMAR_CHARACTERS_PER_TOKEN = 16
"""A grammar of this length costs about as much to send as a token."""

_MEMORY_STEP_BYTES = 16 * 1024
"""The memory budget is told of an answer's growth in steps of this size."""


class AnswerMemory:
    """Tracks the memory of one request's body, and of its answer until that is sent."""

    def __init__(self, budget: MemoryBudget, ticket: Ticket, body_bytes: int) -> None:
        self.answer_bytes = 0
        self._budget = budget
        self._ticket = ticket
        self._body_bytes = body_bytes
        self._reported = 0
        budget.resize(ticket, body_bytes)

    def add(self, size: int) -> None:
        """`size` is negative for what has been sent. Evicts the request if that passes a limit."""
        self.answer_bytes += size
        if self.answer_bytes > limits.ANSWER_BYTES:
            self._ticket.evict(answer_too_large())
        elif abs(self.answer_bytes - self._reported) >= _MEMORY_STEP_BYTES:
            self._reported = self.answer_bytes
            self._budget.resize(self._ticket, self._body_bytes + self.answer_bytes)


def token_bytes(logprobs: int | None) -> int:
    """The memory of one token of an answer, with this many alternatives."""
    return limits.TOKEN_BYTES + (0 if logprobs is None else (1 + logprobs) * limits.LOGPROB_BYTES)


def answer_too_large() -> ApiError:
    return ApiError(
        f"the unsent answer takes more than the limit of {limits.ANSWER_BYTES >> 20} MiB of memory, or about "
        f"{limits.ANSWER_BYTES // limits.LOGPROB_BYTES:,} log-probabilities. Stream it and read it as it "
        "comes, or ask for fewer choices, tokens or log-probabilities",
        code="answer_too_large",
    )


class RequestState:
    def __init__(
        self,
        *,
        client: EngineClient,
        body: Generation,
        prepared: PreparedRequest,
        target: ResolvedModel,
        metrics: RequestMetrics,
        ticket: Ticket,
        memory: AnswerMemory,
        on_end: Callable[[], None],
    ) -> None:
        """Submits the sequences. `on_end` is called once the engine has finished them all."""
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prepared.prompts)
        self.cached_tokens = 0
        self.completion_tokens = 0
        self._client = client
        self._body = body
        self._target = target
        self._metrics = metrics
        self._ticket = ticket
        self._memory = memory
        self._on_end = on_end
        self._unsubmitted = deque(
            enumerate((prompt, number) for prompt in prepared.prompts for number in range(body.n))
        )
        self._running: set[int] = set()
        self._changed: dict[int, Choice] = {}
        self._last_token_at: dict[int, float] = {}
        self._failure: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

        sampling = prepared.prompts[0].samplings[0]
        self._token_bytes = token_bytes(sampling.logprobs)
        tokenizer = target.text_config.tokenizer
        marker = prepared.call_format.opening if prepared.call_format else ""
        self._pieces = (
            tokenizer.without_special(keep=marker) if body.skip_special_tokens else tokenizer.pieces
        )
        self._submit_batch()

    @property
    def ended(self) -> bool:
        """Whether every sequence has finished, and its output has been taken."""
        return not (self._running or self._unsubmitted or self._changed or self._failure)

    async def take(self) -> list[Delta]:
        """Waits for new output if the response is streamed, and otherwise for all of it."""
        if (self._running or self._unsubmitted) and not (self._changed and self._body.stream):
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
            grammar = prompt.samplings[number].grammar or ""
            sequences += 1
            tokens += len(prompt.tokens) + len(grammar) // _GRAMMAR_CHARACTERS_PER_TOKEN
        if self._unsubmitted:
            asyncio.get_running_loop().call_later(_BATCH_INTERVAL_SECONDS, self._submit_batch)

    def _submit(self, index: int, prompt: Prompt, number: int) -> None:
        """`index` counts the request's choices, and `number` those of this prompt."""
        command = Generate(
            id=self._client.new_id(),
            prompt=prompt.tokens,
            sampling=prompt.samplings[number],
            adapter=self._target.adapter,
            cache_salt=self._body.cache_salt,
            flow=self._ticket.flow or "",
            priority=self._body.priority,
        )
        choice = Choice(index, prompt, self._body, self._pieces)
        # A prompt counts once in usage, however many choices it has.
        prompt_tokens = 0 if number else len(prompt.tokens)
        self._client.generate(command, functools.partial(self._on_event, choice, prompt_tokens))
        self._running.add(command.id)

    def _on_event(self, choice: Choice, prompt_tokens: int, event: Started | Token | Failed) -> None:
        if isinstance(event, Token):
            now = self._client.last_event_at
            self._metrics.token(now, self._last_token_at.get(event.id))
            self._last_token_at[event.id] = now
            before = choice.tokens
            choice.add(event)
            self.completion_tokens += choice.tokens - before
            self._changed[choice.index] = choice
            if choice.finish:
                self._client.abort(event.id)  # The engine does not know of stop strings.
                self._running.remove(event.id)
            self._memory.add(self._token_bytes)
        elif isinstance(event, Started):
            self._ticket.started = True
            self._metrics.started(prompt_tokens, event.queue_seconds)
            self.cached_tokens += min(event.cached_tokens, prompt_tokens)
            if event.prompt_logprobs is not None:
                choice.score_prompt(event.prompt_logprobs)
                self._memory.add(len(event.prompt_logprobs) * self._token_bytes)
            return
        else:
            self._failure = self._error_for(event)
            self.abort()
        in_engine = self._running or self._unsubmitted
        if not in_engine:
            self._on_end()
        if self._waiter and (self._body.stream or not in_engine):
            waiter, self._waiter = self._waiter, None
            if not waiter.cancelled():
                waiter.set_result(None)

    def _error_for(self, failure: Failed) -> ApiError:
        if failure.cause != "engine":
            return ApiError(failure.message)
        if self._client.problem():
            # The code tells a gateway that this request may be what stopped the engine.
            return ApiError(failure.message, status=503, code="engine_failed")
        # Not a 503, which invites a retry: NaN logits, say, would recur on another replica.
        return ApiError(failure.message, status=500)
