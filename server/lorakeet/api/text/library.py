"""The conventions of the base model, and of each adapter whose folder has its own.

Trainers save a tokenizer beside almost every adapter, nearly always the same one. Tokenizers are
therefore kept by the digest of their files, and thousands of adapters share a few.
"""

import asyncio
import functools
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from blake3 import blake3

from lorakeet.api.text import tool_calls
from lorakeet.api.text.conventions import Conventions, Defaults
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.common.errors import AdapterError, ModelError
from lorakeet.engine.messages import AdapterRef

T = TypeVar("T")

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TOKENIZERS_KEPT = 8
_REVISIONS_KEPT = 4096


class Library:
    def __init__(
        self,
        folder: Path,
        threads: int,
        template: str | None = None,
        call_format: str | None = None,
        model_defaults: bool = True,
    ) -> None:
        """The last three overrule what the base model's folder says."""
        self._folder = folder
        self._template = template
        self._call_format = call_format
        self._model_defaults = model_defaults
        # One more than may compute at once, so that a short prompt never waits for one long one.
        self._pool = ThreadPoolExecutor(threads + 1, "text")
        self._loader = ThreadPoolExecutor(1, "tokenizers")
        self._tokenizers: OrderedDict[str, Tokenizer] = OrderedDict()
        self._revisions: OrderedDict[str, tuple[str, Conventions]] = OrderedDict()
        self._lock = threading.Lock()
        try:
            tokenizer = Tokenizer(folder)
            self._shipped = _templates(tokenizer)
            stops = Defaults.read(folder / "config.json").stop_tokens
            self.base = self._conventions(tokenizer, self._shipped, folder, Defaults(), stops)
        except Exception as error:  # transformers raises whatever its parsers do
            raise ModelError(
                f"the model's tokenizer or generation settings cannot be read: {error}"
            ) from None
        self._base_digest = _digest(folder)

    async def run(self, work: Callable[[], T]) -> T:
        """Keeps work whose size the caller chooses off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    async def of(self, adapter: AdapterRef) -> Conventions:
        if known := self._recall(adapter.revision):
            return known
        try:
            read = functools.partial(self._read, adapter)
            return await asyncio.get_running_loop().run_in_executor(self._loader, read)
        except Exception as error:
            raise AdapterError(
                f"the adapter's tokenizer or generation settings cannot be read: {error}"
            ) from None

    def _recall(self, revision: str) -> Conventions | None:
        with self._lock:
            if revision not in self._revisions:
                return None
            self._revisions.move_to_end(revision)
            digest, conventions = self._revisions[revision]
            if digest in self._tokenizers:
                self._tokenizers.move_to_end(digest)
            return conventions

    def _read(self, adapter: AdapterRef) -> Conventions:
        if known := self._recall(adapter.revision):
            return known
        folder = Path(adapter.folder)
        digest = _digest(folder)
        if digest in ("", self._base_digest):
            tokenizer = self.base.tokenizer
        else:
            tokenizer = self._tokenizers.get(digest) or self._load(folder)
        templates = _templates(tokenizer) or self._shipped
        if (file := folder / "chat_template.jinja").exists():
            templates = {"default": file.read_text("utf-8-sig")}
        base = self.base
        conventions = self._conventions(tokenizer, templates, folder, base.defaults, set(base.stop_tokens))
        self._remember(adapter.revision, digest, conventions)
        return conventions

    def _load(self, folder: Path) -> Tokenizer:
        """From the adapter's files, with the base model's in place of those that it lacks."""
        with tempfile.TemporaryDirectory() as name:
            (Path(name) / "config.json").symlink_to((self._folder / "config.json").resolve())
            for files in (_VOCABULARY_FILES, _SETTINGS_FILES):
                for file in _existing(folder, files) or _existing(self._folder, files):
                    (Path(name) / file.name).symlink_to(file.resolve())
            return Tokenizer(Path(name))

    def _remember(self, revision: str, digest: str, conventions: Conventions) -> None:
        with self._lock:
            self._revisions[revision] = digest, conventions
            if len(self._revisions) > _REVISIONS_KEPT:
                self._revisions.popitem(last=False)
            if conventions.tokenizer is not self.base.tokenizer:
                self._tokenizers[digest] = conventions.tokenizer
            if len(self._tokenizers) > _TOKENIZERS_KEPT:
                dropped, _ = self._tokenizers.popitem(last=False)
                for user in [user for user, (used, _) in self._revisions.items() if used == dropped]:
                    del self._revisions[user]

    def _conventions(
        self,
        tokenizer: Tokenizer,
        templates: dict[str, str],
        folder: Path,
        defaults: Defaults,
        stops: set[int],
    ) -> Conventions:
        # A copy of the base model's template, saved beside an adapter, does not undo --chat-template.
        if self._template and templates == self._shipped:
            templates = {"default": self._template}
        own = Defaults.read(folder / "generation_config.json")
        if self._model_defaults:
            defaults = defaults.model_copy(update=own.model_dump(exclude_none=True))
        stops = (stops | own.stop_tokens | {tokenizer.hf.eos_token_id}) - {None}
        name = self._call_format or tool_calls.format_of("".join(templates.values()))
        return Conventions(
            tokenizer, templates, tool_calls.FORMATS.get(name or ""), defaults, frozenset(stops)
        )


def _templates(tokenizer: Tokenizer) -> dict[str, str]:
    found = tokenizer.hf.chat_template or {}
    return {"default": found} if isinstance(found, str) else dict(found)


def _existing(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]


def _digest(folder: Path) -> str:
    """Empty for a folder with no tokenizer."""
    files = _existing(folder, _VOCABULARY_FILES + _SETTINGS_FILES)
    return " ".join(f"{file.name}:{blake3(file.read_bytes()).hexdigest()}" for file in files)
