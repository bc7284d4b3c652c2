"""The flags of `lorakeet serve` that say how text becomes tokens, and how an answer is parsed."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakeet.api.text.formats.names import REASONING_PARSERS, TOOL_PARSERS
from lorakeet.api.text.settings import TextSettings
from lorakeet.commands.flags import read_text
from lorakeet.common.errors import LorakeetError

if TYPE_CHECKING:
    from lorakeet.api.text.config_cache import TextConfigCache


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template, or its text, in place of the model's")
    add(
        "--tool-call-parser",
        choices=["auto", "none", *TOOL_PARSERS],
        default="auto",
        metavar="NAME",
        help=f"how the model writes tool calls: {', '.join(TOOL_PARSERS)}, none, or auto to ask the template",
    )
    add(
        "--reasoning-parser",
        choices=["auto", "none", *REASONING_PARSERS],
        metavar="NAME",
        help=f"how the model marks its thinking: {', '.join(REASONING_PARSERS)}, none, or auto to ask the "
        "template (default: auto, but chats with the families of release 0.1 keep their thinking in content)",
    )
    add(
        "--default-chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="variables for the chat template, which a request's own override",
    )
    add(
        "--generation-config",
        choices=["auto", "vllm"],
        default="auto",
        help="take sampling defaults from the model, or OpenAI's with vllm",
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"""{text!r} is not a JSON object, such as '{{"enable_thinking": false}}'"""
    )


def chat_template(given: str | None) -> str | None:
    """As in vLLM, the flag takes a file or the template itself."""
    return given if not given or "{{" in given or "{%" in given else read_text(Path(given), "--chat-template")


def text_configs(
    args: argparse.Namespace, folder: Path, template: str | None, threads: int
) -> "TextConfigCache":
    """Reads the base model's tokenizer. This imports transformers, which takes seconds."""
    from lorakeet.api.text.chat import RESERVED_VARIABLES
    from lorakeet.api.text.config_cache import TextConfigCache

    variables = args.default_chat_template_kwargs or {}
    if reserved := variables.keys() & RESERVED_VARIABLES:
        raise LorakeetError(
            f"--default-chat-template-kwargs: {min(reserved)} is not a variable, and cannot be set"
        )
    settings = TextSettings(
        template=template,
        template_variables=variables,
        tool_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        model_defaults=args.generation_config == "auto" or bool(args.override_generation_config),
    )
    return TextConfigCache(folder, threads, settings)
