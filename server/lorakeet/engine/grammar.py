"""Constrained output, by llguidance."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from lorakeet.common.errors import LorakeetError


class GrammarError(LorakeetError):
    pass


class Grammar:
    """Where one generation stands in its grammar."""

    def __init__(self, matcher: LLMatcher, stops: tuple[int, ...]) -> None:
        self._matcher, self._stops = matcher, stops
        self._check()

    def allowed(self) -> NDArray[np.int32]:
        """One bit for each token, the lowest first."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)

    def advance(self, token: int) -> None:
        if token not in self._stops:
            self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"the output's grammar cannot be followed: {self._matcher.get_error()}")


@lru_cache(maxsize=4)
def _vocabulary(folder: Path, size: int, stops: tuple[int, ...]) -> LLTokenizer:
    """Takes about a second, and the imports more: only those who use a grammar pay."""
    from llguidance.hf import from_tokenizer
    from transformers import AutoTokenizer

    return from_tokenizer(AutoTokenizer.from_pretrained(folder), size, list(stops) or None)


class Grammars:
    """Compiles them off the step loop."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "grammar")

    def compile(self, text: str, tokenizer: Path, vocab_size: int, stops: tuple[int, ...]) -> Future[Grammar]:
        return self._thread.submit(
            lambda: Grammar(LLMatcher(_vocabulary(tokenizer, vocab_size, stops), text, log_level=0), stops)
        )

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
