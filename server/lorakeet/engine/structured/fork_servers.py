"""Finds the fork server for a request's tokenizer, starting one if need be. Runs in the supervisor."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path

from lorakeet.common.errors import LorakeetError
from lorakeet.engine.structured import limits, vocabulary
from lorakeet.engine.structured.processes import SharedMemory, TokenizerProcess, VocabularyKey
from lorakeet.engine.structured.protocol import Settings

_REMEMBERED_FOLDERS = 4096


class TokenizerError(LorakeetError):
    pass


class ForkServers:
    """One tokenizer is identified at a time, and one is indexed at a time."""

    def __init__(self, settings: Settings, memory: SharedMemory) -> None:
        self._settings = settings
        self._memory = memory
        self._model_folder = Path(settings.model_folder)
        self._fingerprints: dict[Path, str] = {}
        self._identifying: tuple[Path, TokenizerProcess] | None = None
        self._servers: dict[VocabularyKey, TokenizerProcess] = {}
        """Least recently used first."""
        self._errors: dict[Path | VocabularyKey, str] = {}

    @property
    def processes(self) -> list[TokenizerProcess]:
        return [*self._servers.values(), *([self._identifying[1]] if self._identifying else [])]

    def find(
        self, adapter_folder: str | None, vocab_size: int, in_use: Callable[[], Collection[TokenizerProcess]]
    ) -> tuple[VocabularyKey, TokenizerProcess] | None:
        """Returns None while the fork server is not ready. Raises TokenizerError if it cannot be."""
        folder = self._model_folder
        if adapter_folder and (
            Path(adapter_folder) in self._fingerprints or vocabulary.has_tokenizer(Path(adapter_folder))
        ):
            folder = Path(adapter_folder)
        # The base model comes first: a vocabulary that it shares is always read from its own files.
        for each in (self._model_folder, folder):
            if each not in self._fingerprints:
                self._raise_error(each)
                if not self._identifying:
                    main = functools.partial(
                        vocabulary.identify, folder=each, model_folder=self._model_folder
                    )
                    self._identifying = each, TokenizerProcess(main)
                return None
        key = self._fingerprints[folder], vocab_size
        if server := self._servers.pop(key, None):
            self._servers[key] = server
            return (key, server) if server.ready else None
        self._raise_error(key)
        if all(server.ready for server in self._servers.values()) and self._make_room(in_use()):
            self._servers[key] = TokenizerProcess(
                functools.partial(
                    vocabulary.serve,
                    folder=self._model_folder if key[0] == self._fingerprints[self._model_folder] else folder,
                    model_folder=self._model_folder,
                    vocab_size=vocab_size,
                    eos_token_id=self._settings.eos_token_id,
                    memory=self._memory.map,
                )
            )
        return None

    def on_readable(self, process: TokenizerProcess) -> None:
        if process.ready:  # A fork server says nothing unasked, so it has died.
            self.drop(process)
            return
        outcome = process.read_outcome()
        subject: Path | VocabularyKey
        if self._identifying and process is self._identifying[1]:
            subject = self._identifying[0]
            self.drop(process)
            if outcome.error is None:
                if len(self._fingerprints) >= _REMEMBERED_FOLDERS:
                    self._fingerprints.clear()
                self._fingerprints[subject] = outcome.fingerprint
        else:
            subject = next(key for key, server in self._servers.items() if server is process)
        if outcome.error is not None:
            self._errors[subject] = outcome.error
            self.drop(process)

    def forget_errors(self) -> None:
        """Call this once the waiting requests have been told: a later request tries again."""
        self._errors.clear()

    def drop(self, process: TokenizerProcess) -> None:
        process.close()
        self._servers = {key: server for key, server in self._servers.items() if server is not process}
        if self._identifying and process is self._identifying[1]:
            self._identifying = None

    def _raise_error(self, subject: Path | VocabularyKey) -> None:
        if (error := self._errors.get(subject)) is not None:
            raise TokenizerError(f"a grammar cannot be enforced with this model's tokenizer: {error}")

    def _make_room(self, in_use: Collection[TokenizerProcess]) -> bool:
        idle = [server for server in self._servers.values() if server not in in_use]
        while sum(each.memory_bytes for each in self._servers.values()) > limits.RESIDENT_VOCABULARY_BYTES:
            if not idle:
                return False
            self.drop(idle.pop(0))
        return True
