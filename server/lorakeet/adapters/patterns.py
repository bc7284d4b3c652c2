r"""`rank_pattern` and `alpha_pattern`: the first key that matches `(.*\.)?(KEY)$` gives a module's value."""

import time
from typing import Generic, TypeVar

import regex

from lorakeet.common.errors import AdapterError

MAX_SECONDS = 2.0
"""The CPU time for all matching of one field: a regex can take exponential time."""
MAX_KEY = 1000

T = TypeVar("T")
_PLAIN = regex.compile(r"\^?(\w+(\\?\.\w+)*)")


class Patterns(Generic[T]):
    """Keys that are plain module names are looked up in a dict, as some trainers list every module."""

    def __init__(self, values: dict[str, T]) -> None:
        self._values = list(values.values())
        self._names: dict[str, int] = {}
        self._expressions: dict[int, str] = {}
        self._seconds = MAX_SECONDS
        for index, key in enumerate(values):
            if len(key) > MAX_KEY:
                raise AdapterError(f"adapter_config.json has a pattern of more than {MAX_KEY} characters")
            if _PLAIN.fullmatch(key):
                self._names.setdefault(key.replace("\\", ""), index)
            else:
                self._expressions[index] = key

    def get(self, module: str, default: T) -> T:
        if not self._values:
            return default
        words = module.split(".")
        suffixes = [f"^{module}", *(".".join(words[start:]) for start in range(len(words)))]
        first = min(self._names.get(suffix, len(self._values)) for suffix in suffixes)
        for index, key in self._expressions.items():
            if index < first and self._matches(key, module):
                first = index
        return self._values[first] if first < len(self._values) else default

    def _matches(self, key: str, module: str) -> bool:
        start = time.thread_time()
        try:
            if self._seconds <= 0:
                raise TimeoutError
            return bool(regex.match(rf"(.*\.)?({key})$", module, timeout=self._seconds, concurrent=True))
        except regex.error as error:
            raise AdapterError(
                f"adapter_config.json has a pattern that is not valid, {key!r}: {error}"
            ) from error
        except TimeoutError:
            raise AdapterError(
                f"adapter_config.json has patterns that take too long to match: {key!r}"
            ) from None
        finally:
            self._seconds -= time.thread_time() - start
