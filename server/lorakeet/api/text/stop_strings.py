"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStringMatcher:
    """Passes text on up to the first of some strings, holding back what might be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text that is now certain; and if one of the strings follows, that and the rest."""
        text = self.held + text
        # The string that is complete soonest wins, so the outcome is the same however the text was cut.
        found = [(at + len(s), at) for s in self._strings if (at := text.find(s)) >= 0]
        if found:
            end, start = min(found)
            self.held = ""
            return text[:start], text[start:end], text[end:]
        cut = min((_possible_start(text, string) for string in self._strings), default=len(text))
        self.held = text[cut:]
        return text[:cut], None, ""


def _possible_start(text: str, string: str) -> int:
    at = text.find(string[0], max(0, len(text) - len(string) + 1))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return at if at >= 0 else len(text)
