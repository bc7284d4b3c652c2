"""Turns a request body into prompts and sampling parameters. Pure functions, run off the event loop."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from lorakeet.api import limits
from lorakeet.api.bodies import Chat, Completion, Function, Generation, NamedTool
from lorakeet.api.errors import ApiError
from lorakeet.api.text import grammar, tool_calls
from lorakeet.api.text.text_config import TextConfig
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.engine.messages import MIN_TEMPERATURE, SamplingParams

_DEFAULT_COMPLETION_TOKENS = 16
_AMPLE_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class ModelLimits:
    context: int
    vocabulary: int


@dataclass
class Prompt:
    tokens: list[int]
    samplings: list[SamplingParams]
    """One for each choice."""
    context: int | None = None
    """The token that the answer's text follows when it is detokenized. See `TokenBytes.context`."""
    echo: str = ""
    offsets: list[int] = field(default_factory=list)
    """The index in `echo` at which each token starts."""


@dataclass
class PreparedRequest:
    prompts: list[Prompt]
    call_format: tool_calls.ToolCallFormat | None = None
    """Set if the answer may hold tool calls."""


def count_sequences(body: Completion | Chat) -> int:
    count = body.n * (len(body.prompts) if isinstance(body, Completion) else 1)
    if count > limits.SEQUENCES:
        raise ApiError(f"prompts times n is {count}; the limit is {limits.SEQUENCES}", "n")
    return count


def prepare_request(body: Completion | Chat, text_config: TextConfig, bounds: ModelLimits) -> PreparedRequest:
    if isinstance(body, Completion):
        prepared = _prepare_completion(body, text_config, bounds)
    else:
        prepared = _prepare_chat(body, text_config, bounds)
    tokenizer = text_config.tokenizer
    pieces = tokenizer.without_special() if body.skip_special_tokens else tokenizer.pieces
    for prompt in prepared.prompts:
        prompt.context = pieces.context(prompt.tokens)
    # Each choice sends its own copy of the prompt to the engine, and all streams wait while it is decoded.
    sampling = prepared.prompts[0].samplings[0]
    tokens = body.n * sum(len(prompt.tokens) for prompt in prepared.prompts)
    if tokens * (1 + (sampling.prompt_logprobs or 0)) > limits.PROMPT_TOKENS:
        scored = ", times the log-probabilities echoed for each," if sampling.prompt_logprobs else ""
        raise ApiError(
            f"the prompts' tokens times n{scored} exceed {limits.PROMPT_TOKENS:,}. Split the request"
        )
    if sampling.grammar and body.n * len(prepared.prompts) > limits.CHOICES:
        raise ApiError(f"with a schema, prompts times n may be {limits.CHOICES} at most", "response_format")
    return prepared


def check_tokens(tokens: Iterable[int], bounds: ModelLimits, param: str) -> None:
    if (highest := max(tokens, default=0)) >= bounds.vocabulary:
        raise ApiError(f"{param}: token id {highest} is outside the vocabulary of {bounds.vocabulary}", param)


def _prepare_completion(body: Completion, text_config: TextConfig, bounds: ModelLimits) -> PreparedRequest:
    tokenizer = text_config.tokenizer
    constraint = grammar.for_answer(form) if (form := body.form) else None
    sampling = _sampling_params(body, text_config, bounds, constraint, body.logprobs)
    if body.echo:
        sampling = msgspec.structs.replace(sampling, prompt_logprobs=body.logprobs)
    prompts = []
    for given in body.prompts:
        tokens = (
            _encode(given, body.add_special_tokens, tokenizer, bounds, "prompt")
            if isinstance(given, str)
            else given
        )
        prompt = _build_prompt(
            tokens,
            body,
            sampling,
            text_config.defaults.max_new_tokens or _DEFAULT_COMPLETION_TOKENS,
            bounds,
            "prompt",
        )
        if body.echo and isinstance(given, str):
            prompt.echo, prompt.offsets = given, tokenizer.offsets(given, body.add_special_tokens)
        elif body.echo:
            prompt.echo, prompt.offsets = _echo_ids(tokens, tokenizer)
        prompts.append(prompt)
    return PreparedRequest(prompts)


def _prepare_chat(body: Chat, text_config: TextConfig, bounds: ModelLimits) -> PreparedRequest:
    constraint, call_format = _chat_constraint(body, text_config)
    sampling = _sampling_params(
        body, text_config, bounds, constraint, body.top_logprobs if body.logprobs else None
    )
    text = text_config.render(body)
    tokens = _encode(text, body.add_special_tokens, text_config.tokenizer, bounds, "messages")
    default_max_tokens = text_config.defaults.max_new_tokens or bounds.context
    return PreparedRequest(
        [_build_prompt(tokens, body, sampling, default_max_tokens, bounds, "messages")], call_format
    )


def _chat_constraint(
    body: Chat, text_config: TextConfig
) -> tuple[str | None, tool_calls.ToolCallFormat | None]:
    """The answer's grammar, if it needs one, and the format of the calls that it may hold."""
    if forced := _forced_tools(body):
        parallel = body.tool_choice == "required" and body.parallel_tool_calls
        return grammar.for_calls(forced, parallel), tool_calls.FORCED
    form, format = body.form, text_config.call_format
    if not body.tools or body.tool_choice == "none":
        return grammar.for_answer(form) if form else None, None
    if not format:
        raise ApiError(
            "tool_choice: this model's format for calls is not known, so it cannot choose by itself. "
            'Ask for "required" or for one tool, or serve it with --tool-call-parser',
            "tool_choice",
        )
    functions = [tool.function for tool in body.tools]
    if not form and not any(function.strict for function in functions):
        return None, format
    token_id = text_config.tokenizer.token_id
    return grammar.for_choice(functions, format, token_id, form, body.parallel_tool_calls), format


def _forced_tools(body: Chat) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, NamedTool):
        functions = [function for function in functions if function.name == body.tool_choice.function.name]
    elif body.tool_choice != "required":
        return []
    if not functions:
        raise ApiError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return functions


def _encode(
    text: str, add_special_tokens: bool, tokenizer: Tokenizer, bounds: ModelLimits, param: str
) -> list[int]:
    """Tries growing prefixes first, so that the context length bounds the work, however long the text is."""
    check_encodable(text, tokenizer, param)
    length = _AMPLE_CHARACTERS_PER_TOKEN * bounds.context
    while length < len(text):
        if len(tokenizer.encode(text[:length], add_special_tokens)) > 1.1 * bounds.context + 16:
            raise _too_long(f"has {len(text):,} characters", bounds, param)
        length *= 2
    return tokenizer.encode(text, add_special_tokens)


def check_encodable(text: str, tokenizer: Tokenizer, param: str) -> None:
    if (fill_token := tokenizer.spec.fill_token) and fill_token in text:
        message = f"{param}: the tokenizer's fill_token, {fill_token}, is not supported"
        raise ApiError(f"{message}. Write the prefix, suffix and middle tokens in the prompt", param)


def _too_long(what: str, bounds: ModelLimits, param: str) -> ApiError:
    message = f"the model's maximum context length is {bounds.context} tokens, but the prompt {what}"
    return ApiError(message, param, code="context_length_exceeded")


def _echo_ids(tokens: list[int], tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """Returns the text of a prompt given as ids, and the index in it at which each token starts."""
    detokenizer = tokenizer.pieces.detokenizer(context=None)
    offsets, length = [], 0
    for token in tokens:
        offsets.append(length + len(detokenizer.pending))
        length += len(detokenizer.add(token))
    return tokenizer.decode(tokens), offsets


def _build_prompt(
    tokens: list[int],
    body: Generation,
    sampling: SamplingParams,
    default_max_tokens: int,
    bounds: ModelLimits,
    param: str,
) -> Prompt:
    """`default_max_tokens` applies if the request sets no `max_tokens`, as far as the context has room."""
    if not tokens:
        raise ApiError(f"{param}: the prompt is empty", param)
    room = bounds.context - len(tokens)
    if room < 1:
        raise _too_long(f"has {len(tokens)}, which leaves no room for an answer", bounds, param)
    max_tokens = (
        min(max(default_max_tokens, body.min_tokens), room) if body.max_tokens is None else body.max_tokens
    )
    if max_tokens > room:
        raise _too_long(f"has {len(tokens)} and max_tokens asks for {max_tokens} more", bounds, param)
    if body.min_tokens > max_tokens:
        raise ApiError(
            f"min_tokens is {body.min_tokens}, but the answer may have only {max_tokens}", "min_tokens"
        )
    check_tokens(tokens, bounds, param)
    samplings = [
        msgspec.structs.replace(sampling, max_tokens=max(max_tokens, 1), seed=_seed(body.seed, choice))
        for choice in range(body.n)
    ]
    return Prompt(tokens, samplings)


def _seed(seed: int | None, choice: int) -> int | None:
    """Spreads the choices' seeds, so that choice 1 of seed s differs from choice 0 of seed s + 1."""
    return None if seed is None else (seed + choice * 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63


def _sampling_params(
    body: Generation,
    text_config: TextConfig,
    bounds: ModelLimits,
    constraint: str | None,
    logprobs: int | None,
) -> SamplingParams:
    def setting(name: str, default: float) -> float:
        return next(
            v for v in (getattr(body, name), getattr(text_config.defaults, name), default) if v is not None
        )

    check_tokens(body.logit_bias, bounds, "logit_bias")
    check_tokens(body.stop_token_ids, bounds, "stop_token_ids")
    conflicting = {
        "ignore_eos": body.ignore_eos,
        "min_tokens": body.min_tokens,
        "stop_token_ids": set(body.stop_token_ids) - text_config.stop_tokens,
    }
    if constraint and (param := next((name for name, given in conflicting.items() if given), None)):
        raise ApiError(f"{param} cannot be honoured where a schema decides when the answer ends", param)
    stops = set(body.stop_token_ids) | (set() if body.ignore_eos else text_config.stop_tokens)
    temperature, top_p, top_k = setting("temperature", 1.0), setting("top_p", 1.0), int(setting("top_k", 0))
    greedy = temperature < MIN_TEMPERATURE or top_p == 0
    return SamplingParams(
        min_tokens=body.min_tokens,
        temperature=0.0 if greedy else temperature,
        top_p=1.0 if greedy else top_p,
        top_k=top_k if 0 < top_k < bounds.vocabulary and not greedy else 0,
        min_p=0.0 if greedy else setting("min_p", 0.0),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=setting("repetition_penalty", 1.0),
        logit_bias=body.logit_bias,
        stop_token_ids=tuple(sorted(token for token in stops if token < bounds.vocabulary)),
        logprobs=logprobs,
        grammar=constraint,
    )
