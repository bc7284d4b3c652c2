"""The conventions of the base model, and of each adapter whose folder has its own.

Trainers save a tokenizer beside almost every adapter, nearly always the same one. Tokenizers are
therefore kept by the digest of their files, and thousands of adapters share a few.
"""

import asyncio
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from lorakeet.api.text import chat, loading, tool_calls
from lorakeet.api.text.text_config import GenerationDefaults, TextConfig
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.common.errors import AdapterError, ModelError
from lorakeet.engine.messages import AdapterRef

T = TypeVar("T")

_TOKENIZERS_KEPT = 16
_REVISIONS_KEPT = 16384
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
        """The last three overrule what the base model's folder says."""
        self._template = template
        self._call_format = call_format
        self._model_defaults = model_defaults
        # One more than may compute at once, so that a short prompt never waits for one long one.
        self._pool = ThreadPoolExecutor(threads + 1, "text")
        self._loader = ThreadPoolExecutor(1, "tokenizers")
        self._tokenizers: OrderedDict[str, Tokenizer] = OrderedDict()
        self._revisions: OrderedDict[str, tuple[str, TextConfig]] = OrderedDict()
        self._lock = threading.Lock()
        try:
            self._source = loading.Tokenizers(folder)
            tokenizer = self._source.base
            self._shipped = tokenizer.templates
            stops = GenerationDefaults.read(folder / "config.json").stop_tokens
            self.base = self._text_config(tokenizer, self._shipped, folder, GenerationDefaults(), stops)
        except Exception as error:  # transformers raises whatever its parsers do
            raise ModelError(f"the model's {_UNREADABLE}: {error}") from None
        self._base_digest = loading.digest(folder)

    async def run(self, work: Callable[[], T]) -> T:
        """Keeps work whose size the caller chooses off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    async def of(self, adapter: AdapterRef) -> TextConfig:
        if known := self._recall(adapter.revision):
            return known
        try:
            read = functools.partial(self._read, adapter)
            return await asyncio.get_running_loop().run_in_executor(self._loader, read)
        except Exception as error:
            raise AdapterError(f"the adapter's {_UNREADABLE}: {error}") from None

    def _recall(self, revision: str) -> TextConfig | None:
        with self._lock:
            if revision not in self._revisions:
                return None
            self._revisions.move_to_end(revision)
            digest, text_config = self._revisions[revision]
            if digest in self._tokenizers:
                self._tokenizers.move_to_end(digest)
            return text_config

    def _read(self, adapter: AdapterRef) -> TextConfig:
        if known := self._recall(adapter.revision):
            return known
        folder = Path(adapter.folder)
        digest = loading.digest(folder)
        if digest in ("", self._base_digest):
            tokenizer = self.base.tokenizer
        else:
            tokenizer = self._tokenizers.get(digest) or self._source.load(folder)
        templates = tokenizer.templates or self._shipped
        if (file := folder / "chat_template.jinja").exists():
            templates = {"default": file.read_text("utf-8-sig")}
        base = self.base
        text_config = self._text_config(tokenizer, templates, folder, base.defaults, set(base.stop_tokens))
        self._remember(adapter.revision, digest, text_config)
        return text_config

    def _remember(self, revision: str, digest: str, text_config: TextConfig) -> None:
        with self._lock:
            self._revisions[revision] = digest, text_config
            if len(self._revisions) > _REVISIONS_KEPT:
                self._revisions.popitem(last=False)
            if text_config.tokenizer is not self.base.tokenizer:
                self._tokenizers[digest] = text_config.tokenizer
            if len(self._tokenizers) > _TOKENIZERS_KEPT:
                dropped, _ = self._tokenizers.popitem(last=False)
                for user in [user for user, (used, _) in self._revisions.items() if used == dropped]:
                    del self._revisions[user]

    def _text_config(
        self,
        tokenizer: Tokenizer,
        templates: dict[str, str],
        folder: Path,
        defaults: GenerationDefaults,
        stops: set[int],
    ) -> TextConfig:
        # A copy of the base model's template, saved beside an adapter, does not undo --chat-template.
        if self._template and templates == self._shipped:
            templates = {"default": self._template}
        if templates != self._shipped:
            for template in templates.values():
                chat.check_syntax(template, tokenizer)
        own = GenerationDefaults.read(folder / "generation_config.json")
        if self._model_defaults:
            defaults = defaults.model_copy(update=own.model_dump(exclude_none=True))
        stops = stops | own.stop_tokens
        if (end := tokenizer.token_id(tokenizer.named.get("eos_token", ""))) is not None:
            stops.add(end)
        name = self._call_format or tool_calls.format_of("".join(templates.values()))
        return TextConfig(
            tokenizer, templates, tool_calls.FORMATS.get(name or ""), defaults, frozenset(stops)
        )
