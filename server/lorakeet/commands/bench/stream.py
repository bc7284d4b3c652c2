"""Times one streamed request. Chunks are timestamped on arrival, and parsed after the stream ends."""

import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from lorakeet.commands.bench.workload import Call


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


@dataclass
class Outcome:
    model: str
    error: str | None = None
    chunks: list[float] = field(default_factory=list)
    """When each chunk with output arrived, in seconds after the request was sent."""
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


async def send(session: aiohttp.ClientSession, url: str, call: Call) -> Outcome:
    sent = time.perf_counter()
    try:
        async with session.post(url, data=call.body) as response:
            if response.status != 200:
                text = await response.text(errors="replace")
                return Outcome(call.model, f"HTTP {response.status}: {text[:300]}")
            arrivals = [(time.perf_counter() - sent, data) async for data in response.content.iter_any()]
        return read(call.model, arrivals)
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        return Outcome(call.model, f"{type(error).__name__}: {error}".removesuffix(": "))


def read(model: str, arrivals: list[tuple[float, bytes]]) -> Outcome:
    outcome = Outcome(model)
    rest = b""
    finished = False
    for at, data in arrivals:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = _decode(line[5:])
            if chunk.error:
                return Outcome(model, f"in the stream: {str(chunk.error)[:300]}")
            for choice in chunk.choices:
                delta = choice.delta
                finished |= choice.finish_reason is not None
                text = choice.text or (
                    delta and (delta.content or delta.reasoning or delta.reasoning_content)
                )
                if text or (finished and not outcome.chunks):
                    outcome.chunks.append(at)
            if usage := chunk.usage:
                outcome.prompt_tokens, outcome.output_tokens = usage.prompt_tokens, usage.completion_tokens
                outcome.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
    if not finished:
        return Outcome(model, "the stream ended before its answer did")
    outcome.seconds = arrivals[-1][0]
    # A server that reports no usage is taken to send a token in each chunk.
    outcome.output_tokens = outcome.output_tokens or len(outcome.chunks)
    return outcome
