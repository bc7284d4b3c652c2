"""The regexes of an adapter's config. They are untrusted, so their size and their time are bounded."""

import re
import time
from functools import lru_cache
from typing import Generic, TypeVar

import regex

from lorakeet.adapters.names import strip_wrappers_in_config, suffixes
from lorakeet.common.errors import AdapterError

MAX_SECONDS = 2.0
"""The CPU time for all of one adapter's matching: a regex can take exponential time."""
SECONDS_PER_MODULE = 100e-6
"""Added for each module of the base model, since one with experts has tens of thousands."""
MAX_LENGTH = 100_000
"""Of one regex, times its repeat counts such as `{3}`. Compiling unrolls those, and cannot be interrupted."""

T = TypeVar("T")
_PLAIN_NAME = re.compile(r"\^?\w+(\\?\.\w+)*")
_WILDCARD = re.compile(r"\?")
_MAX_WILDCARD_SETS = 16
_REPEAT_COUNT = re.compile(r"([\w.\]]?)\{\s*0*(\d{1,9})")
"""The first group is not empty if what repeats is a single character, which holds no other repeat."""


class RegexMatcher:
    """Matches all the regexes of one config, within one budget of time."""

    def __init__(self, num_modules: int) -> None:
        self._seconds_left = MAX_SECONDS + num_modules * SECONDS_PER_MODULE
        self._compiled: dict[str, regex.Pattern[str]] = {}

    def match(self, field: str, pattern: str, name: str, template: str = "{}") -> regex.Match[str] | None:
        """Matches all of `name` against `template`, with the config's `pattern` in it."""
        start, source = time.thread_time(), template.format(pattern)
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            if (compiled := self._compiled.get(source)) is None:
                _check_length(field, pattern)
                compiled = self._compiled[source] = _compile(source)
            return compiled.fullmatch(name, timeout=self._seconds_left, concurrent=True)
        except (regex.error, RecursionError) as error:
            raise AdapterError(
                f"{field} has a pattern that is not valid, {pattern!r:.200}: {error}"
            ) from error
        except TimeoutError:
            raise AdapterError(
                f"the patterns of adapter_config.json take too long to match. The limit of {MAX_SECONDS:g} s "
                f"ran out at {pattern!r:.200} in {field}"
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - start


@lru_cache(maxsize=16)
def _compile(source: str) -> regex.Pattern[str]:
    """Adapters from one trainer share their regexes. The library's own cache would keep 500 large ones."""
    return regex.compile(strip_wrappers_in_config(source), cache_pattern=False)


def _check_length(field: str, pattern: str) -> None:
    """Counts of groups may nest, so they multiply. Of the counts of characters only the largest matters."""
    length, largest = len(pattern), 1
    for character, count in _REPEAT_COUNT.findall(pattern):
        if character:
            largest = max(largest, int(count))
        else:
            length = min(length * max(int(count), 1), MAX_LENGTH + 1)
    if length * largest > MAX_LENGTH:
        raise AdapterError(
            f"{field} has a pattern of more than {MAX_LENGTH:,} characters, times its repeat counts: "
            f"{pattern!r:.200}"
        )


class PatternDict(Generic[T]):
    r"""`rank_pattern` or `alpha_pattern`: the first key that matches `(.*\.)?(KEY)$` gives a name's value."""

    def __init__(self, field: str, values: dict[str, T], matcher: RegexMatcher) -> None:
        self._field, self._matcher, self._values = field, matcher, list(values.values())
        self._regexes: dict[int, str] = {}
        self._names: dict[str, int] = {}
        """Some trainers list every module, so keys that are plain names are looked up, not tried in turn."""
        self._wildcards: dict[int, set[tuple[int, ...]]] = {}
        """An unescaped dot matches any character. By length, the positions where plain names have those."""
        for index, key in enumerate(map(strip_wrappers_in_config, values)):
            if _PLAIN_NAME.fullmatch(key):
                name = key.replace("\\.", "\0").replace(".", "?").replace("\0", ".")
                positions = tuple(found.start() for found in _WILDCARD.finditer(name))
                known = self._wildcards.setdefault(len(name), set())
                if positions in known or len(known) < _MAX_WILDCARD_SETS:
                    known.add(positions)
                    self._names.setdefault(name, index)
                    continue
            self._regexes[index] = key

    def get(self, name: str, default: T) -> T:
        if not self._values:
            return default
        first = len(self._values)
        for suffix in f"^{name}", *suffixes(name):
            for positions in self._wildcards.get(len(suffix), ()):
                characters = list(suffix)
                for position in positions:
                    characters[position] = "?"
                first = min(first, self._names.get("".join(characters), first))
        for index, key in self._regexes.items():
            if index > first:
                break
            if self._matcher.match(self._field, key, name, r"(.*\.)?({})"):
                return self._values[index]
        return self._values[first] if first < len(self._values) else default
