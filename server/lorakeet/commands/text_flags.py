"""The flags of `lorakeet serve` that say how text becomes tokens, and how an answer is parsed."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lorakeet.commands.flags import read_text

if TYPE_CHECKING:
    from lorakeet.api.text.config_cache import TextConfigCache


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("text").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template, or its text, in place of the model's")
    add(
        "--tool-call-parser",
        choices=["hermes", "llama3_json", "mistral"],
        help="how the model writes tool calls (default: read from the template)",
    )
    add(
        "--generation-config",
        choices=["auto", "vllm"],
        default="auto",
        help="take sampling defaults from the model, or OpenAI's with vllm",
    )


def chat_template(given: str | None) -> str | None:
    """As in vLLM, the flag takes a file or the template itself."""
    return given if not given or "{{" in given or "{%" in given else read_text(Path(given), "--chat-template")


def text_configs(
    args: argparse.Namespace, folder: Path, template: str | None, threads: int
) -> "TextConfigCache":
    """Reads the base model's tokenizer. This imports transformers, which takes seconds."""
    from lorakeet.api.text.config_cache import TextConfigCache

    follows_model = args.generation_config == "auto" or bool(args.override_generation_config)
    return TextConfigCache(folder, threads, template, args.tool_call_parser, follows_model)
