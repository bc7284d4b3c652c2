"""Builds a grammar in llguidance's Lark syntax. Each method returns an expression, for use in others."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from lorakeet.api import limits
from lorakeet.api.errors import ApiError
from lorakeet.api.text import schemas
from lorakeet.api.text.schemas import Schema

ANY_TEXT = "(?s:.*)"
NOTHING = '""'

# If any whitespace is allowed, an uncertain model fills its whole answer with it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_BYTES = 2 * limits.SCHEMA_BYTES


@dataclass(frozen=True)
class Vocabulary:
    size: int = 0
    token_id: Callable[[str], int | None] = lambda _: None
    control_tokens: Sequence[int] = ()
    """The ids, in order, of the tokens that no text in a grammar matches, such as <tool_call>."""
    stop_tokens: frozenset[int] = frozenset()


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    def __init__(self, param: str, vocabulary: Vocabulary | None = None) -> None:
        """`param` is the request's parameter that errors name."""
        self._param = param
        self._vocabulary = vocabulary or Vocabulary()
        self._names: dict[tuple[str, str], str] = {}
        self._bytes = 0

    def finish(self, start: str) -> str:
        self._count(start)
        rules = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._count(body)
            self._names[body, options] = f"r{len(self._names)}"
        return self._names[body, options]

    def marker(self, text: str) -> str:
        """A marker is one token in most vocabularies, and plain text in the others."""
        return literal(text) if (id := self._vocabulary.token_id(text)) is None else f"<[{id}]>"

    def leading_marker(self, text: str) -> str:
        """A marker that stands where free text could. The lexer would otherwise prefer the longer text."""
        is_text = self._vocabulary.token_id(text) is None
        return self.rule(literal(text), "[lazy]") if is_text else self.marker(text)

    def free_text(self, without: str, pattern: str = ANY_TEXT) -> str:
        """Text that starts as the regex `pattern` says, with any control tokens but the marker `without`."""
        token = self._control_token(without)
        return self.rule(f"/{pattern}/ ({token} /{ANY_TEXT}/)*") if token else f"/{pattern}/"

    def through(self, marker: str, pattern: str = ANY_TEXT) -> str:
        """Free text and then a marker, which also counts when it is spelled out, as it does for a parser."""
        text = self.free_text(marker, pattern)
        ways = [self.rule(f"/{pattern}/ {literal(marker)}", "[lazy]")]
        if token := self._control_token(marker):
            spelled = self.rule(f"/{ANY_TEXT}/ {literal(marker)}", "[lazy]")
            ways.append(f"{text} {token} {spelled}")
        if self._vocabulary.token_id(marker) is not None:
            ways.append(f"{text} {self.marker(marker)}")
        return self.rule(" | ".join(ways))

    def json(self, schema: Schema, strict: bool) -> str:
        """Each schema is a grammar of its own, so that its $refs hold."""
        options = _OPTIONS if strict else _OPTIONS | {"lenient": True}
        enforceable = schemas.for_llguidance(schema, strict) | {"x-guidance": options}
        return self.rule(f"%json {schemas.compact(enforceable)}")

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """The expressions in order, with separators between. Each comes with whether it is required."""
        first = later = NOTHING
        for expression, required in reversed(members):
            member = self.rule(expression)
            first = self.rule(f"{member} {later}" if required else f"{member} {later} | {first}")
            later = self.rule(f"({literal(separator)} {member}){'' if required else '?'} {later}")
        return first

    def _control_token(self, without: str) -> str | None:
        """Any one, except the marker `without` and those that would end the answer."""
        vocabulary = self._vocabulary
        banned = vocabulary.stop_tokens | {vocabulary.token_id(without)}
        if not (allowed := [id for id in vocabulary.control_tokens if id not in banned]):
            return None
        # By negation, since the tokenizer's last tokens may be unknown to the model, and so to llguidance.
        return self.rule(f"<[^{','.join(_gaps([*allowed, vocabulary.size]))}]>")

    def _count(self, text: str) -> None:
        self._bytes += len(text.encode())
        if self._bytes > _MAX_BYTES:
            message = f"the schemas or choices together are larger than {_MAX_BYTES:,} bytes"
            raise ApiError(f"{self._param}: {message}", self._param)


def _gaps(ids: Sequence[int]) -> Iterator[str]:
    """The ranges that are missing from the ordered ids, below the last."""
    for before, id in zip([-1, *ids], ids, strict=False):
        if id > before + 1:
            yield f"{before + 1}-{id - 1}"
