"""Which requests are prepared on a thread of the front end. The trip to a text worker costs about 2 ms."""

import functools
import re

from lorakeet.api import parsing
from lorakeet.api.bodies import Conversation
from lorakeet.api.inference.request import GenerationRequest, RawPrompts
from lorakeet.api.text.text_config import TextConfig

_MAX_MESSAGES = 32
"""Some templates look through all the messages for each one."""


def is_plain(request: GenerationRequest, text_config: TextConfig, base: TextConfig, body_bytes: int) -> bool:
    """Whether preparing it is quick, and runs nothing that an adapter's author wrote."""
    given, options = request.input, request.options
    is_small = body_bytes <= parsing.SMALL_BYTES and not text_config.tokenizer.digest
    if isinstance(given, RawPrompts):
        needs_tokenizer = given.echo or options.bad_words or isinstance(given.prompts[0], str)
        return is_small or not (needs_tokenizer or options.structured_outputs or options.allowed_token_ids)
    template = text_config.templates.get("default")
    return (
        is_small
        and template is not None
        and template == base.templates.get("default")
        and _loops_only_over_its_input(template.source)
        and _is_only_text(given)
        and not (options.structured_outputs or request.drop_old_turns)
    )


@functools.cache
def _loops_only_over_its_input(source: str) -> bool:
    """A precaution against a base model's template, not a proof. A false match only costs a worker."""
    return not re.search(r"\b(range|macro|recursive)\b|\*", source)


def _is_only_text(conversation: Conversation) -> bool:
    """The template is given no structure or variable of the caller's making."""
    return len(conversation.messages) <= _MAX_MESSAGES and not (
        conversation.tools
        or conversation.documents
        or conversation.chat_template_kwargs
        or any(message.tool_calls for message in conversation.messages)
    )
