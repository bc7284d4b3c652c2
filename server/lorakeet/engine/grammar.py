"""Constrained output, by llguidance."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from lorakeet.common.errors import LorakeetError

_VOCABULARIES_KEPT = 8


class GrammarError(LorakeetError):
    pass


class Grammar:
    """Where one generation stands in its grammar."""

    def __init__(self, vocabulary: LLTokenizer, text: str, stops: tuple[int, ...]) -> None:
        self._matcher, self._stops = LLMatcher(vocabulary, text, log_level=0), {*stops, vocabulary.eos_token}
        self._check()

    def allowed(self) -> NDArray[np.int32]:
        """One bit for each token, the lowest first."""
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        if self._matcher.is_accepting():
            for token in self._stops:
                words[token // 32] |= 1 << token % 32
        return words.view(np.int32)

    def advance(self, token: int) -> None:
        if not (token in self._stops and self._matcher.is_accepting()):
            self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"the output's grammar cannot be followed: {self._matcher.get_error()}")


class _AddedToken(msgspec.Struct, frozen=True):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: tuple[_AddedToken, ...] = ()


@lru_cache(maxsize=256)
def _added_tokens(folder: Path) -> tuple[_AddedToken, ...] | None:
    file = folder / "tokenizer.json"
    return msgspec.json.decode(file.read_bytes(), type=_TokenizerFile).added_tokens if file.exists() else None


class Grammars:
    """Compiles them off the step loop.

    Indexing a vocabulary takes about a second, and holds the interpreter's lock. So the base's is indexed at
    start-up, and an adapter gets one of its own only if its added tokens differ.
    """

    def __init__(self, model: Path, size: int, end_of_text: int | list[int] | None) -> None:
        self._model = model
        self._end = end_of_text[0] if isinstance(end_of_text, list) else end_of_text
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._vocabularies: dict[object, LLTokenizer] = {}
        if (model / "tokenizer.json").exists():
            self._thread.submit(self._vocabulary, None, size)

    def compile(self, text: str, adapter: str | None, size: int, stops: tuple[int, ...]) -> Future[Grammar]:
        return self._thread.submit(lambda: Grammar(self._vocabulary(adapter, size), text, stops))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _vocabulary(self, adapter: str | None, size: int) -> LLTokenizer:
        folder = Path(adapter) if adapter and _added_tokens(Path(adapter)) is not None else self._model
        key = (added := _added_tokens(folder)), size
        if not (vocabulary := self._vocabularies.pop(key, None)):
            text = _converted(folder) if added is None else (folder / "tokenizer.json").read_text("utf-8")
            # A tokenizer may know more tokens than its model, or fewer.
            size = max([size, *(token.id + 1 for token in added or ())])
            vocabulary = LLTokenizer(text, n_vocab=size, eos_token=self._end)
        self._vocabularies[key] = vocabulary
        if len(self._vocabularies) > _VOCABULARIES_KEPT:
            del self._vocabularies[next(iter(self._vocabularies))]
        return vocabulary


def _converted(folder: Path) -> str:
    """For older models, whose tokenizers come in other formats."""
    from transformers import AutoTokenizer  # This import takes seconds.

    return str(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.to_str())
