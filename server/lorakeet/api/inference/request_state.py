"""A request's sequences while the engine has them.

Tokens are handled as they arrive, whether or not the caller reads. So a slow reader holds nothing in the
engine, and a busy front end sends fewer and longer chunks instead of falling behind.
"""

import asyncio
import functools
from collections.abc import Callable

from lorakeet.api.bodies import Generation
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.choice import Choice, Delta
from lorakeet.api.inference.preprocess import PreparedRequest
from lorakeet.api.metrics.serving import RequestMetrics
from lorakeet.api.service import ResolvedModel
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import Failed, Generate, Started, Token


class RequestState:
    def __init__(
        self,
        client: EngineClient,
        body: Generation,
        prepared: PreparedRequest,
        target: ResolvedModel,
        meter: RequestMetrics,
        on_end: Callable[[], None],
    ) -> None:
        """Starts every sequence. `on_end` is called once the engine has none of them left."""
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prepared.prompts)
        self.cached_tokens = 0
        self.completion_tokens = 0
        self._client = client
        self._body = body
        self._meter = meter
        self._on_end = on_end
        self._running: set[int] = set()
        self._changed: dict[int, Choice] = {}
        self._last_token_at: dict[int, float] = {}
        self._failure: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

        tokenizer = target.text_config.tokenizer
        marker = prepared.call_format.opening if prepared.call_format else ""
        pieces = tokenizer.without_special(keep=marker) if body.skip_special_tokens else tokenizer.pieces
        for prompt in prepared.prompts:
            for number, sampling in enumerate(prompt.samplings):
                choice = Choice(len(self._running), prompt, body, pieces)
                command = Generate(client.new_id(), prompt.tokens, sampling, target.adapter, body.cache_salt)
                # A prompt counts once, however many choices it has.
                counted = 0 if number else len(prompt.tokens)
                client.generate(command, functools.partial(self._on_event, choice, counted))
                self._running.add(command.id)

    @property
    def ended(self) -> bool:
        """Whether all has been taken."""
        return not (self._running or self._changed or self._failure)

    async def take(self) -> list[Delta]:
        """Waits for news if the answer is streamed, and otherwise for its end."""
        if self._running and not (self._changed and self._body.stream):
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._failure:
            raise self._failure
        changed, self._changed = self._changed, {}
        return [choice.take() for choice in changed.values()]

    def abort(self) -> None:
        while self._running:
            self._client.abort(self._running.pop())

    def _on_event(self, choice: Choice, prompt_tokens: int, event: Started | Token | Failed) -> None:
        if isinstance(event, Token):
            now = self._client.last_event_at
            self._meter.token(now, self._last_token_at.get(event.id))
            self._last_token_at[event.id] = now
            before = choice.tokens
            choice.add(event)
            self.completion_tokens += choice.tokens - before
            self._changed[choice.index] = choice
            if choice.finish:
                self._client.abort(event.id)  # after a stop string, which the engine cannot see
                self._running.remove(event.id)
        elif isinstance(event, Started):
            self._meter.started(prompt_tokens, event.queue_seconds)
            self.cached_tokens += min(event.cached_tokens, prompt_tokens)
            if event.prompt_logprobs is not None:
                choice.score_prompt(event.prompt_logprobs)
            return
        else:
            self._failure = ApiError(event.message, status=503 if event.cause == "engine" else 400)
            self.abort()
        if not self._running:
            self._on_end()
        if self._waiter and (self._body.stream or not self._running):
            waiter, self._waiter = self._waiter, None
            if not waiter.cancelled():
                waiter.set_result(None)
