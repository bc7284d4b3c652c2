"""A worker: compiles grammars and computes bitmasks for its requests, one at a time, under a CPU timer."""

import contextlib
import mmap
import os
import re
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lorakeet.engine.structured import limits, protocol
from lorakeet.engine.structured.protocol import Advance, Define, Forget, Remove, Results, Start
from lorakeet.workers import sandbox
from lorakeet.workers.channel import Channel, ChannelClosedError

# llguidance's defaults refuse ordinary schemas, such as an object with 520 optional properties. The limits on
# this process bound the work instead.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    initial_lexer_fuel=100_000_000,
    step_lexer_fuel=20_000_000,
    step_max_items=20_000_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)
_REPLAY_TOKENS = 32
"""Replayed under one setting of the CPU timer."""
_SLOW_SECONDS = 0.003
_DEDICATED_NICENESS = 10
_GRAMMAR_EXCERPT = re.compile(r"\n *\d+ \| ")
"""llguidance ends an error with numbered lines of the grammar, which the caller did not write."""


class _GrammarError(Exception):
    pass


@dataclass(slots=True)
class _Grammar:
    text: str
    compiled: LLMatcher | None = None
    """In its initial state. Each request follows a copy."""
    slow: bool = False
    """Its latest bitmask was slow."""


@dataclass(slots=True)
class _Request:
    start: Start
    grammar: _Grammar
    unconsumed: list[int]
    matcher: LLMatcher | None = None


class Worker:
    def __init__(
        self, tokenizer: LLTokenizer, memory: mmap.mmap, marker_offset: int, dedicated: bool
    ) -> None:
        """The handle being worked on is kept at `marker_offset`, so that a crash is blamed on its request."""
        self._tokenizer = tokenizer
        self._memory = memory
        self._marker_offset = marker_offset
        self._dedicated = dedicated
        self._cpu_seconds = limits.CPU_SECONDS if dedicated else limits.SHARED_CPU_SECONDS
        self._grammars: dict[int, _Grammar] = {}
        self._requests: dict[int, _Request] = {}
        self._queue: deque[int] = deque()
        self._slow_queue: deque[int] = deque()
        self._results = Results()

    def run(self, sock: socket.socket) -> None:
        """Each round computes all quick bitmasks and one slow one, so slow grammars delay others little."""
        sandbox.limit_memory(limits.WORKER_MEMORY_BYTES)
        if self._dedicated:
            os.nice(_DEDICATED_NICENESS)
        channel, decode = Channel(sock), msgspec.msgpack.Decoder(list[protocol.WorkerCommand]).decode
        with contextlib.suppress(ChannelClosedError):
            while True:
                for payload in channel.receive(0 if self._slow_queue else None):
                    for command in decode(payload):
                        self._handle(command)
                while self._queue:
                    if request := self._requests.get(handle := self._queue.popleft()):
                        if request.grammar.slow or request.grammar.compiled is None:
                            self._slow_queue.append(handle)
                        else:
                            self._compute(request)
                self._report(channel)
                if self._slow_queue and (request := self._requests.get(self._slow_queue.popleft())):
                    self._compute(request)
                    self._report(channel)

    def _handle(self, command: protocol.WorkerCommand) -> None:
        match command:
            case Advance(tokens):
                for handle, token in tokens.items():
                    self._requests[handle].unconsumed.append(token)
                self._queue += tokens
            case Start():
                grammar = self._grammars[command.grammar_id]
                self._requests[command.handle] = _Request(command, grammar, command.tokens)
                self._queue.append(command.handle)
            case Remove(handle):
                self._requests.pop(handle, None)
                self._results.removed.append(handle)
            case Define(grammar_id, text):
                self._grammars[grammar_id] = _Grammar(text)
            case Forget(grammar_id):
                del self._grammars[grammar_id]

    def _report(self, channel: Channel) -> None:
        if self._results:
            channel.send(self._results)
            self._results = Results()

    def _compute(self, request: _Request) -> None:
        handle, started = request.start.handle, time.perf_counter()
        struct.pack_into("q", self._memory, self._marker_offset, handle)
        sandbox.limit_cpu_time(self._cpu_seconds)
        try:
            if request.matcher is None:
                request.matcher = self._compiled(request.grammar).deep_copy()
            self._consume(request, request.matcher)
            self._write_bitmask(request.start, request.matcher)
            self._results.ready.append(handle)
        except _GrammarError as error:
            self._results.failed[handle] = str(error)
        sandbox.limit_cpu_time(0)
        struct.pack_into("q", self._memory, self._marker_offset, 0)
        request.grammar.slow = time.perf_counter() - started > _SLOW_SECONDS

    def _compiled(self, grammar: _Grammar) -> LLMatcher:
        if grammar.compiled is None:
            grammar.compiled = LLMatcher(self._tokenizer, grammar.text, log_level=0, limits=_PARSER_LIMITS)
            grammar.compiled.compute_bitmask()  # Copies inherit the lexer states that this builds.
        _check(grammar.compiled, "the grammar cannot be enforced")
        return grammar.compiled

    def _consume(self, request: _Request, matcher: LLMatcher) -> None:
        for count, token in enumerate(request.unconsumed, 1):
            is_stop = token in request.start.stop_token_ids or token == self._tokenizer.eos_token
            if not (is_stop and matcher.is_accepting()):
                matcher.consume_token(token)
            if count % _REPLAY_TOKENS == 0:
                sandbox.limit_cpu_time(self._cpu_seconds)
        request.unconsumed.clear()

    def _write_bitmask(self, start: Start, matcher: LLMatcher) -> None:
        bitmask = matcher.compute_bitmask()
        _check(matcher, "the output's grammar cannot be followed")
        # A tokenizer may know more tokens than its model.
        size = protocol.bitmask_bytes(start.vocab_size)
        self._memory[start.offset : start.offset + size] = bitmask[:size]
        if matcher.is_accepting():
            for token in (*start.stop_token_ids, self._tokenizer.eos_token):
                if token < start.vocab_size:
                    self._memory[start.offset + token // 8] |= 1 << token % 8


def _check(matcher: LLMatcher, problem: str) -> None:
    if matcher.is_error():
        cause = " ".join(_GRAMMAR_EXCERPT.split(matcher.get_error(), maxsplit=1)[0].split())
        raise _GrammarError(
            f"{problem}: {cause if len(cause) <= 500 else f'{cause[:300]} ... {cause[-200:]}'}"
        )
