"""Finds the chat templates in a folder, and renders them with transformers."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from lorakeet.api.text.files import parse_json, read_existing

# transformers picks no other names by itself: "tool_use" for a request with tools, otherwise "default".
_NAMES = ("default", "tool_use")
_NAME_OF_FILE = {
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
# chat_template.json is where processors kept the template. It counts only if the tokenizer has none.
_JSON_FILES = ("tokenizer_config.json", "chat_template.json")

Json = dict[str, Any]


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Config(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


def read_templates(folder: Path) -> dict[str, str]:
    """Their sources by name. Jinja files take precedence, as in transformers."""
    templates: dict[str, str] = {}
    for name, data in read_existing(folder, tuple(_NAME_OF_FILE)).items():
        try:
            templates[_NAME_OF_FILE[name]] = data.decode().replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise ValueError(f"{name} is not UTF-8") from None
    for name in _JSON_FILES:
        if "default" not in templates:
            templates = _from_config(parse_json(read_existing(folder, (name,)), name, _Config)) | templates
    return {name: templates[name] for name in _NAMES if name in templates}


def _from_config(config: _Config) -> dict[str, str]:
    found = config.chat_template or {}
    if isinstance(found, list):
        return {each.name: each.template for each in found}
    return {"default": found} if isinstance(found, str) else found


def compile_template(source: str) -> None:
    """Fills transformers' cache of compiled templates. Rendering reports any error."""
    with contextlib.suppress(TemplateError, SyntaxError, RecursionError):
        render_jinja_template(conversations=[], chat_template=source)


def render_template(source: str, messages: list[Json], tools: list[Json], variables: Json) -> str:
    """Raises whatever the template does. `variables` may hold transformers' options too."""
    rendered: Any = render_jinja_template(
        conversations=[messages], tools=list(tools) or None, chat_template=source, **variables
    )
    text: str = rendered[0][0]
    text.encode()  # A template can write a lone surrogate, which no tokenizer takes.
    return text
