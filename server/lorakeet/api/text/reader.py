"""Reads the TextConfig of the base model, and of adapters. An adapter's is only ever read in a worker."""

import functools
from pathlib import Path

from lorakeet.api.text import loading, tool_calls
from lorakeet.api.text.probing import ChatTemplate, probe
from lorakeet.api.text.templates import read_templates
from lorakeet.api.text.text_config import GenerationDefaults, TextConfig, select_template
from lorakeet.api.text.tokenizer import Tokenizer

_MAX_TEMPLATES = 256


class TextConfigReader:
    def __init__(
        self, folder: Path, template: str | None, call_format: str | None, model_defaults: bool
    ) -> None:
        """The last three are --chat-template, --tool-call-parser and whether --generation-config is auto."""
        self._template_override = template
        self._call_format_override = call_format
        self._use_model_defaults = model_defaults
        spec, self.base_summary = loading.read_base(folder)
        self._base_templates = read_templates(folder)
        self.base = self._build(
            folder,
            Tokenizer(spec),
            sources=self._base_templates,
            defaults=GenerationDefaults(),
            stop_tokens=GenerationDefaults.read(folder / "config.json").stop_tokens,
        )

    def read_adapter(self, folder: Path, tokenizer: Tokenizer) -> TextConfig:
        own = read_templates(folder)
        return self._build(
            folder,
            tokenizer,
            sources=own if "default" in own else self._base_templates | own,
            defaults=self.base.defaults,
            stop_tokens=set(self.base.stop_tokens),
        )

    def _build(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        sources: dict[str, str],
        defaults: GenerationDefaults,
        stop_tokens: set[int],
    ) -> TextConfig:
        """`defaults` and `stop_tokens` are inherited; the folder's generation_config.json adds to them."""
        special_tokens = tokenizer.spec.special_tokens
        templates = self._probed(sources, special_tokens)
        own = GenerationDefaults.read(folder / "generation_config.json")
        if self._use_model_defaults:
            defaults = defaults.model_copy(update=own.model_dump(exclude_none=True))
        stop_tokens = stop_tokens | own.stop_tokens
        if (eos := tokenizer.token_id(special_tokens.get("eos_token", ""))) is not None:
            stop_tokens.add(eos)
        for_tools = select_template(templates, has_tools=True)
        call_format = self._call_format_override or (for_tools.call_format if for_tools else None)
        return TextConfig(
            tokenizer=tokenizer,
            templates=templates,
            call_format=tool_calls.FORMATS.get(call_format or ""),
            defaults=defaults,
            stop_tokens=frozenset(stop_tokens),
        )

    def _probed(self, sources: dict[str, str], special_tokens: dict[str, str]) -> dict[str, ChatTemplate]:
        # --chat-template replaces the base model's templates, and copies of them beside an adapter.
        if self._template_override:
            own = {name: text for name, text in sources.items() if text != self._base_templates.get(name)}
            sources = {"default": self._template_override} | own
        templates = {name: _probe(text, tuple(special_tokens.items())) for name, text in sources.items()}
        # A base model whose own template is broken still serves completions.
        for template in templates.values():
            if template.syntax_error and template.source not in self._base_templates.values():
                raise ValueError(template.syntax_error)
        return templates


@functools.lru_cache(_MAX_TEMPLATES)
def _probe(source: str, special_tokens: tuple[tuple[str, str], ...]) -> ChatTemplate:
    return probe(source, dict(special_tokens))
