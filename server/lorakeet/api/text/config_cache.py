"""Caches each model's TextConfig, and runs the work that uses one.

Chat templates and adapters' tokenizers are other people's programs, run on callers' input. They run in worker
processes, where a loop, a crash or a huge allocation fails only its own request. A job first gets a short
time on the *quick* pool. If it needs more, it starts again on the *slow* pool, and ordinary jobs go on.

Trainers save a tokenizer beside almost every adapter, nearly always the same one. Tokenizers are therefore
cached by the digest of their files, and thousands of adapters share a few.
"""

import asyncio
import pickle
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lorakeet.api import limits
from lorakeet.api.errors import ApiError
from lorakeet.api.text import jobs
from lorakeet.api.text.jobs import PortableConfig, PortableTokenizer
from lorakeet.api.text.reader import TextConfigReader
from lorakeet.api.text.settings import TextSettings
from lorakeet.api.text.text_config import TextConfig
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.common.errors import AdapterError, ModelError
from lorakeet.engine.client import EngineError
from lorakeet.engine.messages import AdapterRef
from lorakeet.workers import pickling
from lorakeet.workers.fork_server import ForkServer, Limits
from lorakeet.workers.pool import Pool, WorkerDiedError

T = TypeVar("T")

_MAX_TOKENIZERS = 16
_MAX_REVISIONS = 16384
_UNREADABLE = "tokenizer, chat template or generation settings cannot be read"
_WEIGHT_FILES = ("adapter_config.json", "adapter_model.")

_QUICK_LIMITS = Limits(cpu_seconds=0.25, memory_bytes=64 << 20)
_SLOW_LIMITS = Limits(limits.TEXT_CPU_SECONDS, limits.TEXT_MEMORY_BYTES, niceness=5)
_QUICK_BODY_BYTES = 256 * 1024
"""A larger request goes straight to the slow pool."""
_INLINE_BODY_BYTES = 32 * 1024
"""A larger request is pickled on a thread."""


@dataclass(frozen=True)
class _Workers:
    server: ForkServer
    quick: Pool
    slow: Pool
    loading: Pool


class TextConfigCache:
    def __init__(self, folder: Path, threads: int, settings: TextSettings | None = None) -> None:
        try:
            self._reader = TextConfigReader(folder, settings or TextSettings())
        except Exception as error:  # transformers raises whatever its parsers do
            raise ModelError(f"the model's {_UNREADABLE}: {error}") from None
        self.base = self._reader.base
        # One spare, so that a short prompt never waits behind a single long one.
        self._concurrency = threads + 1
        self._threads = ThreadPoolExecutor(self._concurrency, "text")
        self._workers: _Workers | None = None
        self._tokenizers: OrderedDict[str, Tokenizer] = OrderedDict()
        self._revisions: OrderedDict[str, TextConfig] = OrderedDict()

    def start_workers(self) -> _Workers:
        """Forks this process, at the latest when a worker is first needed. Do it while other threads idle."""
        if not self._workers:
            server = ForkServer(jobs.Context(self._reader))
            self._workers = _Workers(
                server=server,
                quick=Pool(server, _QUICK_LIMITS, size=self._concurrency),
                slow=Pool(server, _SLOW_LIMITS, size=2, per_flow=1),
                loading=Pool(server, jobs.LOAD_LIMITS, size=2),
            )
        return self._workers

    def problem(self) -> str | None:
        """Why no chat can be served until the server restarts, if that is so."""
        if self._workers and not self._workers.server.alive:
            return "the process that starts workers for chat templates and tokenizers has been killed"
        return None

    async def run_in_thread(self, work: Callable[[], T]) -> T:
        """For our own code, when its time depends on the request."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def run_in_worker(
        self, work: Callable[[TextConfig], T], text_config: TextConfig, *, flow: str, body_bytes: int
    ) -> T:
        """`work` and its result are pickled. Raises ApiError, with the limit, if it passes one."""
        workers = self.start_workers()
        pool = workers.quick if body_bytes <= _QUICK_BODY_BYTES else workers.slow
        job = partial(jobs.run, work=work, config=PortableConfig.of(text_config), pickled_spec=None)
        while True:
            pickled = (
                pickle.dumps(job)
                if body_bytes <= _INLINE_BODY_BYTES
                else await self.run_in_thread(partial(pickling.dumps, job))
            )
            try:
                result: T = await pool.run(pickled, flow)
                return result
            except jobs.TokenizerMissingError:
                job = partial(job, pickled_spec=text_config.tokenizer.pickled_spec)
            except WorkerDiedError as error:
                if problem := self.problem():
                    raise ApiError(problem, status=503) from None
                if pool is workers.slow:
                    raise ApiError(
                        f"applying the chat template and the tokenizer to this request {error}"
                    ) from None
                pool = workers.slow

    async def of(self, adapter: AdapterRef) -> TextConfig:
        if text_config := self._revisions.get(adapter.revision):
            self._revisions.move_to_end(adapter.revision)
            if text_config.tokenizer.digest:
                self._tokenizers.move_to_end(text_config.tokenizer.digest)
            return text_config
        folder = Path(adapter.folder)
        try:
            names = await self.run_in_thread(lambda: [file.name for file in folder.iterdir()])
            has_only_weights = all(name.startswith(_WEIGHT_FILES) for name in names)
            text_config = self.base if has_only_weights else await self._read(folder)
        except WorkerDiedError as error:
            if problem := self.problem():
                raise EngineError(problem) from None
            raise AdapterError(f"reading the adapter's tokenizer and chat template {error}") from None
        except (ValueError, OSError) as error:
            raise AdapterError(f"the adapter's {_UNREADABLE}: {error}") from None
        self._put(adapter.revision, text_config)
        return text_config

    async def _read(self, folder: Path) -> TextConfig:
        known = {"": self.base.tokenizer, **self._tokenizers}
        job = partial(jobs.read_adapter, folder=folder, known_digests=list(known))
        pool = self.start_workers().loading
        result: tuple[PortableConfig, PortableTokenizer] = await pool.run(pickle.dumps(job), flow=str(folder))
        config, portable = result
        # Another load may have added the tokenizer meanwhile, or evicted it.
        tokenizer = self._tokenizers.get(config.digest) or known.get(config.digest)
        return config.with_tokenizer(tokenizer or self._decoding_tokenizer(portable, config.digest))

    def _decoding_tokenizer(self, portable: PortableTokenizer, digest: str) -> Tokenizer:
        spec = portable.decoding_spec
        if spec.shares_vocabulary:
            table: Any = spec.backend
            table.base_model = self.base.tokenizer.backend.model
        tokenizer = Tokenizer(replace(spec, shares_vocabulary=False), digest=digest)
        tokenizer.pickled_spec = portable.pickled_spec
        return tokenizer

    def _put(self, revision: str, text_config: TextConfig) -> None:
        self._revisions[revision] = text_config
        if len(self._revisions) > _MAX_REVISIONS:
            self._revisions.popitem(last=False)
        if digest := text_config.tokenizer.digest:
            self._tokenizers[digest] = text_config.tokenizer
            self._tokenizers.move_to_end(digest)
        if len(self._tokenizers) > _MAX_TOKENIZERS:
            evicted, _ = self._tokenizers.popitem(last=False)
            for stale in [key for key, each in self._revisions.items() if each.tokenizer.digest == evicted]:
                del self._revisions[stale]
