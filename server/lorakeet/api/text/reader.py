"""Reads the TextConfig of the base model, and of adapters. An adapter's is only ever read in a worker."""

import functools
from pathlib import Path

from lorakeet.api.text import loading
from lorakeet.api.text.files import parse_json, read_existing
from lorakeet.api.text.model_formats import choose_formats
from lorakeet.api.text.probing import ChatTemplate, probe
from lorakeet.api.text.settings import TextSettings
from lorakeet.api.text.templates import Json, read_templates
from lorakeet.api.text.text_config import GenerationDefaults, TextConfig, select_template
from lorakeet.api.text.tokenizer import Tokenizer

_MAX_TEMPLATES = 256


class TextConfigReader:
    def __init__(self, folder: Path, settings: TextSettings) -> None:
        self._settings = settings
        config = parse_json(read_existing(folder, ("config.json",)), "config.json", Json)
        self._model_type = str(config.get("model_type"))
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
        if self._settings.model_defaults:
            defaults = defaults.model_copy(update=own.model_dump(exclude_none=True))
        stop_tokens = stop_tokens | own.stop_tokens
        formats = choose_formats(
            [each for has_tools in (True, False) if (each := select_template(templates, has_tools))],
            tool_parser=self._settings.tool_parser,
            reasoning_parser=self._settings.reasoning_parser,
            model_type=self._model_type,
            token_id=tokenizer.token_id,
        )
        ends = [special_tokens.get("eos_token", ""), *(formats.calls.stop_markers if formats.calls else ())]
        stop_tokens.update(id for id in map(tokenizer.token_id, ends) if id is not None)
        return TextConfig(
            tokenizer=tokenizer,
            templates=templates,
            default_variables=self._settings.template_variables,
            formats=formats,
            defaults=defaults,
            stop_tokens=frozenset(stop_tokens),
        )

    def _probed(self, sources: dict[str, str], special_tokens: dict[str, str]) -> dict[str, ChatTemplate]:
        # --chat-template replaces the base model's templates, and copies of them beside an adapter.
        if self._settings.template:
            own = {name: text for name, text in sources.items() if text != self._base_templates.get(name)}
            sources = {"default": self._settings.template} | own
        templates = {name: _probe(text, tuple(special_tokens.items())) for name, text in sources.items()}
        # A base model whose own template is broken still serves completions.
        for template in templates.values():
            if template.syntax_error and template.source not in self._base_templates.values():
                raise ValueError(template.syntax_error)
        return templates


@functools.lru_cache(_MAX_TEMPLATES)
def _probe(source: str, special_tokens: tuple[tuple[str, str], ...]) -> ChatTemplate:
    return probe(source, dict(special_tokens))
