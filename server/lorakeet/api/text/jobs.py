"""The code that runs in text workers. `config_cache.py` sends them these jobs."""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lorakeet.api import limits
from lorakeet.api.errors import ApiError
from lorakeet.api.text import loading
from lorakeet.api.text.reader import TextConfigReader
from lorakeet.api.text.templates import compile_template
from lorakeet.api.text.text_config import TextConfig
from lorakeet.api.text.token_table import TokenTable
from lorakeet.api.text.tokenizer import Tokenizer, TokenizerSpec
from lorakeet.workers.fork_server import Limits, Worker

LOAD_LIMITS = Limits(limits.TEXT_LOAD_CPU_SECONDS, limits.TEXT_LOAD_MEMORY_BYTES, niceness=5)

_MAX_TOKENIZERS = 16
_MAX_OWN_VOCABULARIES = 2
_MAX_TEMPLATES = 64
"""Fewer than transformers keeps compiled."""


class TokenizerMissingError(Exception):
    """The worker does not have the job's tokenizer. Send the job again, with it."""


@dataclass(frozen=True)
class PortableConfig:
    """A TextConfig whose tokenizer is named by its digest, so that it pickles small."""

    fields: dict[str, Any]
    digest: str

    @classmethod
    def of(cls, config: TextConfig) -> "PortableConfig":
        fields = {name: value for name, value in vars(config).items() if name != "tokenizer"}
        return cls(fields, config.tokenizer.digest)

    def with_tokenizer(self, tokenizer: Tokenizer) -> TextConfig:
        return TextConfig(tokenizer=tokenizer, **self.fields)


@dataclass(frozen=True)
class PortableTokenizer:
    pickled_spec: bytes
    """For workers. Unpickling builds the tokenizer, so the front end only passes it on."""
    decoding_spec: TokenizerSpec
    """For the front end. Its backend is a TokenTable."""


class Context:
    """Each worker has its own copy."""

    def __init__(self, reader: TextConfigReader) -> None:
        self.reader = reader
        self.compiled_templates = {template.source for template in reader.base.templates.values()}
        self._tokenizers: dict[str, Tokenizer] = {}
        """Least recently used first."""

    def tokenizer(self, digest: str) -> Tokenizer | None:
        if digest in self._tokenizers:
            self._tokenizers[digest] = self._tokenizers.pop(digest)
        return self._tokenizers.get(digest) if digest else self.reader.base.tokenizer

    def add_tokenizer(self, spec: TokenizerSpec, digest: str) -> Tokenizer:
        tokenizer = self._tokenizers[digest] = Tokenizer(spec, self.reader.base.tokenizer, digest)
        own = [key for key, each in self._tokenizers.items() if not each.spec.shares_vocabulary]
        if len(own) > _MAX_OWN_VOCABULARIES:
            del self._tokenizers[own[0]]
        elif len(self._tokenizers) > _MAX_TOKENIZERS:
            del self._tokenizers[next(iter(self._tokenizers))]
        return tokenizer


def read_adapter(
    worker: Worker, *, folder: Path, known_digests: Collection[str]
) -> tuple[PortableConfig, PortableTokenizer | None]:
    """Also returns the tokenizer, unless the front end has it. Raises ValueError for any broken file."""
    context: Context = worker.context
    reader = context.reader
    with _errors_as(lambda error: ValueError(str(error)[:1000])):
        digest = loading.tokenizer_digest(folder, reader.base_summary)
        tokenizer = context.tokenizer(digest) or context.add_tokenizer(
            loading.read_adapter(folder, reader.base_summary), digest
        )
        config = PortableConfig.of(reader.read_adapter(folder, tokenizer))
        if not digest or digest in known_digests:
            return config, None
        spec = tokenizer.spec
        table: Any = TokenTable.of(tokenizer.backend, reader.base.tokenizer.backend, spec.shares_vocabulary)
        return config, PortableTokenizer(pickle.dumps(spec), replace(spec, backend=table))


def run(
    worker: Worker,
    *,
    work: Callable[[TextConfig], object],
    config: PortableConfig,
    pickled_spec: bytes | None,
) -> object:
    context: Context = worker.context
    if not (tokenizer := context.tokenizer(config.digest)):
        if pickled_spec is None:
            raise TokenizerMissingError
        with worker.caching(LOAD_LIMITS):
            tokenizer = context.add_tokenizer(pickle.loads(pickled_spec), config.digest)
    text_config = config.with_tokenizer(tokenizer)
    for template in text_config.templates.values():
        if template.source not in context.compiled_templates:
            if len(context.compiled_templates) >= _MAX_TEMPLATES:
                context.compiled_templates.clear()
            with worker.caching(LOAD_LIMITS):
                compile_template(template.source)
            context.compiled_templates.add(template.source)

    def convert(error: BaseException) -> Exception:
        if isinstance(error, ApiError):
            return error
        if config.digest:
            return ApiError(f"the adapter's tokenizer fails on this text: {error}")
        return RuntimeError("".join(traceback.format_exception(error)))

    with _errors_as(convert):
        return work(text_config)


@contextlib.contextmanager
def _errors_as(convert: Callable[[BaseException], Exception]) -> Iterator[None]:
    """Libraries raise errors that cannot be pickled, and a Rust panic is not even an Exception."""
    try:
        yield
    except MemoryError:
        raise
    except BaseException as error:
        raise convert(error) from None
