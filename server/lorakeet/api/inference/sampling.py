"""The engine's sampling parameters for a request. Pure functions, run off the event loop."""

from collections.abc import Iterable

from lorakeet.api import limits
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.request import GenerationRequest, Options, RawPrompts
from lorakeet.api.text.text_config import TextConfig
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.engine.messages import MIN_TEMPERATURE, SamplingParams


def check_tokens(tokens: Iterable[int], vocabulary: int, param: str) -> None:
    if (highest := max(tokens, default=0)) >= vocabulary:
        raise ApiError(f"{param}: token id {highest} is outside the vocabulary of {vocabulary}", param)


def choice_seed(seed: int | None, choice: int) -> int | None:
    """Spreads the choices' seeds, so that choice 1 of seed s differs from choice 0 of seed s + 1."""
    return None if seed is None else (seed + choice * 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63


def listed_tokens(sampling: SamplingParams) -> int:
    """The length of its long lists, which each sequence carries to the engine as it does its prompt."""
    return len(sampling.allowed_token_ids or ()) + sum(map(len, sampling.bad_words))


def sampling_params(
    request: GenerationRequest, text_config: TextConfig, vocabulary: int, grammar: str | None
) -> SamplingParams:
    """All but `max_tokens` and `seed`, which depend on the prompt and on the choice."""
    options = request.options

    def setting(name: str, default: float) -> float:
        given = getattr(options, name), getattr(text_config.defaults, name), default
        return next(value for value in given if value is not None)

    check_tokens(options.logit_bias, vocabulary, "logit_bias")
    check_tokens(options.stop_token_ids, vocabulary, "stop_token_ids")
    check_tokens(options.allowed_token_ids or (), vocabulary, "allowed_token_ids")
    if grammar:
        _check_fits_grammar(options, text_config)
    stops = set(options.stop_token_ids) | (set() if options.ignore_eos else text_config.stop_tokens)
    bad_words = _bad_words(options.bad_words, text_config.tokenizer, vocabulary)
    allowed = set(options.allowed_token_ids or ())
    if allowed and not allowed - {word[-1] for word in bad_words} - (stops if options.min_tokens else set()):
        message = "allowed_token_ids: none of them may be left, once bad_words and min_tokens ban theirs"
        raise ApiError(message, "allowed_token_ids")
    temperature, top_p, top_k = setting("temperature", 1.0), setting("top_p", 1.0), int(setting("top_k", 0))
    greedy = temperature < MIN_TEMPERATURE or top_p == 0
    echoed = request.logprobs if isinstance(request.input, RawPrompts) and request.input.echo else None
    return SamplingParams(
        min_tokens=options.min_tokens,
        temperature=0.0 if greedy else temperature,
        top_p=1.0 if greedy else top_p,
        top_k=top_k if 0 < top_k < vocabulary and not greedy else 0,
        min_p=0.0 if greedy else setting("min_p", 0.0),
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=setting("repetition_penalty", 1.0),
        logit_bias=options.logit_bias,
        stop_token_ids=tuple(sorted(token for token in stops if token < vocabulary)),
        allowed_token_ids=tuple(sorted(allowed)) or None,
        bad_words=bad_words,
        logprobs=request.logprobs,
        prompt_logprobs=max((n for n in (echoed, request.prompt_logprobs) if n is not None), default=None),
        grammar=grammar,
    )


def _check_fits_grammar(options: Options, text_config: TextConfig) -> None:
    conflicting = {
        "ignore_eos": options.ignore_eos,
        "min_tokens": options.min_tokens,
        "stop_token_ids": set(options.stop_token_ids) - text_config.stop_tokens,
        "allowed_token_ids": options.allowed_token_ids,
        "bad_words": options.bad_words,
    }
    if param := next((name for name, given in conflicting.items() if given), None):
        message = f"{param} cannot be honoured where a schema decides the answer's tokens and when it ends"
        raise ApiError(message, param)


def _bad_words(words: list[str], tokenizer: Tokenizer, vocabulary: int) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens at the start of a text than after a space, and both are banned."""
    runs: set[tuple[int, ...]] = set()
    for word in words:
        bare = word.lstrip() or word
        if not (tokens := tokenizer.encode(bare, add_special_tokens=False)):
            raise ApiError(f"bad_words: {word!r} has no tokens", "bad_words")
        runs |= {tuple(tokens), tuple(tokenizer.encode(f" {bare}", add_special_tokens=False))}
    if (count := sum(map(len, runs))) > limits.BAD_WORD_TOKENS:
        raise ApiError(
            f"bad_words: with and without a leading space they have {count:,} tokens; "
            f"the limit is {limits.BAD_WORD_TOKENS:,}",
            "bad_words",
        )
    # A token that the model does not have cannot be generated anyway.
    return tuple(sorted(run for run in runs if run and max(run) < vocabulary))
