"""The TextConfig of the base model, and a cache of those of adapters.

Trainers save a tokenizer beside almost every adapter, nearly always the same one. Tokenizers are
therefore cached by the digest of their files, and thousands of adapters share a few.
"""

import asyncio
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from lorakeet.api.text import loading, tool_calls
from lorakeet.api.text.probing import ChatTemplate, probe
from lorakeet.api.text.templates import read_templates
from lorakeet.api.text.text_config import GenerationDefaults, TextConfig, select_template
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.common.errors import AdapterError, ModelError
from lorakeet.engine.messages import AdapterRef

T = TypeVar("T")

_MAX_TOKENIZERS = 16
_MAX_TEMPLATES = 256
_MAX_REVISIONS = 16384
_UNREADABLE = "tokenizer, chat template or generation settings cannot be read"


class TextConfigCache:
    def __init__(
        self,
        folder: Path,
        threads: int,
        template: str | None = None,
        call_format: str | None = None,
        model_defaults: bool = True,
    ) -> None:
        """The last three are --chat-template, --tool-call-parser and whether --generation-config is auto."""
        self._template_override = template
        self._call_format_override = call_format
        self._use_model_defaults = model_defaults
        # One spare thread, so that a short prompt never waits behind a single long one.
        self._pool = ThreadPoolExecutor(threads + 1, "text")
        self._loader = ThreadPoolExecutor(1, "tokenizers")
        self._tokenizers: OrderedDict[str, Tokenizer] = OrderedDict()
        self._revisions: OrderedDict[str, TextConfig] = OrderedDict()
        self._lock = threading.Lock()
        try:
            spec, self._base_summary = loading.read_base(folder)
            self._base_templates = read_templates(folder)
            self.base = self._build(
                folder,
                Tokenizer(spec),
                sources=self._base_templates,
                defaults=GenerationDefaults(),
                stop_tokens=GenerationDefaults.read(folder / "config.json").stop_tokens,
            )
        except Exception as error:  # transformers raises whatever its parsers do
            raise ModelError(f"the model's {_UNREADABLE}: {error}") from None

    async def run(self, work: Callable[[], T]) -> T:
        """Runs work whose size depends on the request in a thread, off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    async def of(self, adapter: AdapterRef) -> TextConfig:
        if cached := self._get(adapter.revision):
            return cached
        try:
            return await asyncio.get_running_loop().run_in_executor(self._loader, self._load, adapter)
        except Exception as error:
            raise AdapterError(f"the adapter's {_UNREADABLE}: {error}") from None

    def _load(self, adapter: AdapterRef) -> TextConfig:
        if cached := self._get(adapter.revision):
            return cached
        folder, base = Path(adapter.folder), self.base
        digest = loading.tokenizer_digest(folder, self._base_summary)
        tokenizer = self._tokenizers.get(digest) if digest else base.tokenizer
        if not tokenizer:
            tokenizer = Tokenizer(loading.read_adapter(folder, self._base_summary), base.tokenizer, digest)
        own = read_templates(folder)
        text_config = self._build(
            folder,
            tokenizer,
            sources=own if "default" in own else self._base_templates | own,
            defaults=base.defaults,
            stop_tokens=set(base.stop_tokens),
        )
        self._put(adapter.revision, text_config)
        return text_config

    def _get(self, revision: str) -> TextConfig | None:
        with self._lock:
            if text_config := self._revisions.get(revision):
                self._revisions.move_to_end(revision)
                if text_config.tokenizer.digest:
                    self._tokenizers.move_to_end(text_config.tokenizer.digest)
            return text_config

    def _put(self, revision: str, text_config: TextConfig) -> None:
        with self._lock:
            self._revisions[revision] = text_config
            if len(self._revisions) > _MAX_REVISIONS:
                self._revisions.popitem(last=False)
            if digest := text_config.tokenizer.digest:
                self._tokenizers[digest] = text_config.tokenizer
                self._tokenizers.move_to_end(digest)
            if len(self._tokenizers) > _MAX_TOKENIZERS:
                _, evicted = self._tokenizers.popitem(last=False)
                for stale in [key for key, config in self._revisions.items() if config.tokenizer is evicted]:
                    del self._revisions[stale]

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
