"""One sequence of an answer: its tokens as text, up to its end."""

import codecs
from typing import Literal

from msgspec import Struct

from lorakeet.api.bodies import Generation
from lorakeet.api.inference.preprocess import Prompt
from lorakeet.api.text.stop_strings import StopStringMatcher
from lorakeet.api.text.tokenizer import TokenBytes
from lorakeet.engine.messages import Logprobs, Token

Finish = Literal["stop", "length"]

_Decoder = codecs.getincrementaldecoder("utf-8")


class Scored(Struct):
    token: int
    logprobs: Logprobs | None
    """None for the first token of a prompt."""
    offset: int


class Delta(Struct):
    """What a choice has gained since it was last taken. Taken once, at the end, it is the whole choice."""

    index: int
    text: str
    scored: list[Scored]
    finish: Finish | None


class Choice:
    def __init__(self, index: int, prompt: Prompt, body: Generation, pieces: TokenBytes) -> None:
        self.index = index
        self.tokens = 0
        self.finish: Finish | None = None
        self._prompt = prompt
        self._body = body
        self._pieces = pieces
        self._decode = _Decoder("replace").decode
        self._finder = StopStringMatcher(stops) if (stops := body.stop_strings) else None
        self._texts = [prompt.echo]
        self._offset = len(prompt.echo)
        self._scored: list[Scored] = []

    def score_prompt(self, logprobs: list[Logprobs]) -> None:
        self._scored += map(Scored, self._prompt.tokens, [None, *logprobs], self._prompt.offsets)

    def add(self, event: Token) -> None:
        body = self._body
        if body.max_tokens == 0:  # the engine makes one token at the least
            self.finish = "length"
            return
        self.tokens += 1
        self.finish = finish = event.finish
        shown = finish != "stop" or body.include_stop_str_in_output
        text = self._decode(self._pieces[event.token] if shown else b"", finish is not None)
        if event.logprobs:
            self._scored.append(Scored(event.token, event.logprobs, self._offset))
            self._offset += len(text)
        if self._finder and self.tokens > body.min_tokens:
            text, stop, _ = self._finder.feed(text)
            if stop:
                self.finish = "stop"
                text += stop if body.include_stop_str_in_output else ""
            elif finish:
                text += self._finder.held
        self._texts.append(text)

    def take(self) -> Delta:
        delta = Delta(self.index, "".join(self._texts), self._scored, self.finish)
        self._texts, self._scored = [], []
        return delta
