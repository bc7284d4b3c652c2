"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopStringMatcher:
    """Passes text through up to the first stop string, and holds back what might be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text that can be sent, the stop string after it if any, and the rest."""
        text = self.held + text
        # The stop string that ends first wins, so the result does not depend on how the text was chunked.
        found = [(at + len(s), at) for s in self._strings if (at := text.find(s)) >= 0]
        if found:
            end, start = min(found)
            self.held = ""
            return text[:start], text[start:end], text[end:]
        cut = min((_possible_start(text, string) for string in self._strings), default=len(text))
        self.held = text[cut:]
        return text[:cut], None, ""

    def would_stop(self, text: str) -> bool:
        """Whether `feed` would find a stop string. Changes nothing."""
        text = self.held + text
        return any(string in text for string in self._strings)


def _possible_start(text: str, string: str) -> int:
    at = text.find(string[0], max(0, len(text) - len(string) + 1))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return at if at >= 0 else len(text)
