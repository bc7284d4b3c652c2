"""Turns a request into token ids and sampling parameters. Pure functions, run off the event loop."""

import bisect
from dataclasses import dataclass, field

import msgspec

from lorakeet.api import limits
from lorakeet.api.bodies import Conversation
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.request import GenerationRequest, Options, RawPrompts
from lorakeet.api.inference.sampling import check_tokens, choice_seed, listed_tokens, sampling_params
from lorakeet.api.text import grammar
from lorakeet.api.text.output import OutputFormat
from lorakeet.api.text.planning import ChatPlan, plan_chat
from lorakeet.api.text.text_config import TextConfig
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.engine.messages import SamplingParams

_DEFAULT_COMPLETION_TOKENS = 16
_AMPLE_CHARACTERS_PER_TOKEN = 8
_ANSWER_SHARE = 4
"""A prompt that is cut to fit leaves this fraction of the context free, where the request does not say."""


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
    output: OutputFormat | None = None
    """How to parse the answer. None if it is plain text."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.tokens) for prompt in self.prompts)

    @property
    def queued_tokens(self) -> int:
        """Each choice sends the engine its own copy of the prompt, and of the lists that mask tokens."""
        samplings = self.prompts[0].samplings
        return len(samplings) * (self.prompt_tokens + len(self.prompts) * listed_tokens(samplings[0]))


def prepare_request(
    request: GenerationRequest, text_config: TextConfig, bounds: ModelLimits
) -> PreparedRequest:
    if isinstance(request.input, RawPrompts):
        prepared = _prepare_raw(request, request.input, text_config, bounds)
    else:
        prepared = _prepare_chat(request, request.input, text_config, bounds)
    tokenizer = text_config.tokenizer
    pieces = tokenizer.without_special() if request.options.skip_special_tokens else tokenizer.pieces
    for prompt in prepared.prompts:
        prompt.context = pieces.context(prompt.tokens)
    # All streams wait while the engine decodes these.
    sampling = prepared.prompts[0].samplings[0]
    alternatives = request.n * prepared.prompt_tokens * (sampling.prompt_logprobs or 0)
    if prepared.queued_tokens + alternatives > limits.PROMPT_TOKENS:
        masks = " with allowed_token_ids and bad_words," if listed_tokens(sampling) else ""
        scored = ", times the log-probabilities echoed for each," if alternatives else ""
        raise ApiError(
            f"the prompts' tokens{masks} times n{scored} exceed {limits.PROMPT_TOKENS:,}. Split the request"
        )
    if sampling.grammar and request.sequences > limits.CHOICES:
        raise ApiError(f"with a schema, prompts times n may be {limits.CHOICES} at most", "response_format")
    return prepared


def plan(request: GenerationRequest, conversation: Conversation, text_config: TextConfig) -> ChatPlan:
    form = request.options.structured_outputs
    return plan_chat(conversation, form, text_config, always_split=request.always_split_reasoning)


def _prepare_raw(
    request: GenerationRequest, raw: RawPrompts, text_config: TextConfig, bounds: ModelLimits
) -> PreparedRequest:
    tokenizer, options = text_config.tokenizer, request.options
    constraint = grammar.for_answer(form) if (form := options.structured_outputs) else None
    sampling = sampling_params(request, text_config, bounds.vocabulary, constraint)
    default_max_tokens = text_config.defaults.max_new_tokens or _DEFAULT_COMPLETION_TOKENS
    keep = _tokens_to_keep(options, default_max_tokens, bounds)
    prompts = []
    for given in raw.prompts:
        whole = given
        if isinstance(whole, str):
            whole = encode(whole, raw.add_special_tokens, tokenizer, bounds, "prompt", keep)
        tokens = whole[keep] if keep else whole
        prompt = _build_prompt(tokens, request, sampling, default_max_tokens, bounds, "prompt")
        if raw.echo and isinstance(given, str) and len(tokens) == len(whole):
            prompt.echo, prompt.offsets = given, tokenizer.offsets(given, raw.add_special_tokens)
        elif raw.echo:
            prompt.echo, prompt.offsets = _echo_ids(tokens, tokenizer)
        prompts.append(prompt)
    return PreparedRequest(prompts)


def _prepare_chat(
    request: GenerationRequest, conversation: Conversation, text_config: TextConfig, bounds: ModelLimits
) -> PreparedRequest:
    if request.drop_old_turns:
        conversation = _without_old_turns(request, conversation, text_config, bounds)
    chat = plan(request, conversation, text_config)
    sampling = sampling_params(request, text_config, bounds.vocabulary, chat.grammar)
    default_max_tokens = text_config.defaults.max_new_tokens or bounds.context
    keep = _tokens_to_keep(request.options, default_max_tokens, bounds)
    tokenizer = text_config.tokenizer
    tokens = encode(chat.prompt, conversation.add_special_tokens, tokenizer, bounds, "messages", keep)
    tokens = tokens[keep] if keep else tokens
    prompt = _build_prompt(tokens, request, sampling, default_max_tokens, bounds, "messages")
    # A chat's response has the prompt's log-probabilities once, not for each choice.
    prompt.samplings[1:] = [
        msgspec.structs.replace(each, prompt_logprobs=None) for each in prompt.samplings[1:]
    ]
    return PreparedRequest([prompt], chat.output)


def _without_old_turns(
    request: GenerationRequest, conversation: Conversation, text_config: TextConfig, bounds: ModelLimits
) -> Conversation:
    """Drops as few turns as leave room for an answer. System messages and the last turn always stay."""
    messages = conversation.messages
    room = min(request.options.max_tokens or bounds.context, bounds.context // _ANSWER_SHARE)

    def starting_at(start: int) -> Conversation:
        instructions = [each for each in messages[:start] if each.role in ("system", "developer")]
        return conversation.model_copy(update={"messages": instructions + messages[start:]})

    def fits(start: int) -> bool:
        text = text_config.render(starting_at(start))
        tokens = _encode_enough(text, conversation.add_special_tokens, text_config.tokenizer, bounds.context)
        return len(tokens) + room <= bounds.context

    starts = [number for number, message in enumerate(messages) if message.role == "user"]
    if not starts or fits(0):
        return conversation
    return starting_at(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


def _tokens_to_keep(options: Options, default_max_tokens: int, bounds: ModelLimits) -> slice | None:
    count = options.truncate_prompt_tokens
    if count is None:
        return None
    if count == -1:
        unstated = min(default_max_tokens, bounds.context // _ANSWER_SHARE)
        answer = unstated if options.max_tokens is None else options.max_tokens
        count = max(bounds.context - max(answer, 1), 1)
    if not 0 < count <= bounds.context:
        message = f"truncate_prompt_tokens: must be -1, or from 1 to the context length of {bounds.context}"
        raise ApiError(message, "truncate_prompt_tokens")
    return slice(-count, None) if options.truncation_side == "left" else slice(count)


def encode(
    text: str,
    add_special_tokens: bool,
    tokenizer: Tokenizer,
    bounds: ModelLimits,
    param: str,
    keep: slice | None = None,
) -> list[int]:
    """Refuses a text that is far too long, unless the caller will `keep` only one end of the result."""
    check_encodable(text, tokenizer, param)
    from_end = bool(keep and keep.start)
    tokens = _encode_enough(text, add_special_tokens, tokenizer, bounds.context, from_end)
    is_partial = len(text) > _AMPLE_CHARACTERS_PER_TOKEN * bounds.context
    if not keep and is_partial and len(tokens) > bounds.context:
        raise _too_long(f"has {len(text):,} characters", bounds, param)
    return tokens


def _encode_enough(
    text: str, add_special_tokens: bool, tokenizer: Tokenizer, context: int, from_end: bool = False
) -> list[int]:
    """The tokens of the text, or of a part at its start or end that has well over `context` of them.

    So the context length bounds the work, however long the text is.
    """
    length = _AMPLE_CHARACTERS_PER_TOKEN * context
    while length < len(text):
        tokens = tokenizer.encode(text[-length:] if from_end else text[:length], add_special_tokens)
        if len(tokens) > 1.1 * context + 16:
            return tokens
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
    request: GenerationRequest,
    sampling: SamplingParams,
    default_max_tokens: int,
    bounds: ModelLimits,
    param: str,
) -> Prompt:
    """`default_max_tokens` applies if the request sets no `max_tokens`, as far as the context has room."""
    options = request.options
    if not tokens:
        raise ApiError(f"{param}: the prompt is empty", param)
    room = bounds.context - len(tokens)
    if room < 1:
        raise _too_long(f"has {len(tokens)}, which leaves no room for an answer", bounds, param)
    max_tokens = options.max_tokens
    if max_tokens is None:
        max_tokens = min(max(default_max_tokens, options.min_tokens), room)
    elif request.fit_max_tokens:
        max_tokens = min(max_tokens, room)
    if max_tokens > room:
        raise _too_long(f"has {len(tokens)} and max_tokens asks for {max_tokens} more", bounds, param)
    if options.min_tokens > max_tokens:
        raise ApiError(
            f"min_tokens is {options.min_tokens}, but the answer may have only {max_tokens}", "min_tokens"
        )
    check_tokens(tokens, bounds.vocabulary, param)
    samplings = [
        msgspec.structs.replace(
            sampling, max_tokens=max(max_tokens, 1), seed=choice_seed(options.seed, choice)
        )
        for choice in range(request.n)
    ]
    return Prompt(tokens, samplings)
