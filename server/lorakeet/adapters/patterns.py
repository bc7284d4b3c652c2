r"""`rank_pattern` and `alpha_pattern`: the first key that matches `(.*\.)?(KEY)$` gives a module's value."""

import time
from typing import Generic, TypeVar

import regex

from lorakeet.common.errors import AdapterError

MAX_SECONDS = 2.0
"""For all of one adapter's matching. An expression can be written that never ends."""
MAX_KEY = 1000

T = TypeVar("T")
_PLAIN = regex.compile(r"\^?(\w+(\\?\.\w+)*)")


class Patterns(Generic[T]):
    """Some trainers list every module by name. Those keys are looked up, not tried one by one."""

    def __init__(self, values: dict[str, T]) -> None:
        self._values = list(values.values())
        self._names: dict[str, int] = {}
        self._expressions: dict[int, str] = {}
        self._seconds = MAX_SECONDS
        for place, key in enumerate(values):
            if len(key) > MAX_KEY:
                raise AdapterError(f"adapter_config.json has a pattern of more than {MAX_KEY} characters")
            if _PLAIN.fullmatch(key):
                self._names.setdefault(key.replace("\\", ""), place)
            else:
                self._expressions[place] = key

    def get(self, module: str, default: T) -> T:
        if not self._values:
            return default
        words = module.split(".")
        endings = [f"^{module}", *(".".join(words[start:]) for start in range(len(words)))]
        first = min(self._names.get(ending, len(self._values)) for ending in endings)
        for place, key in self._expressions.items():
            if place < first and self._matches(key, module):
                first = place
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
