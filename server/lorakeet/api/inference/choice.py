"""One choice of a response: detokenizes a sequence's tokens and applies its stop strings."""

from typing import Literal

from msgspec import Struct

from lorakeet.api.bodies import Generation
from lorakeet.api.inference.preprocess import Prompt
from lorakeet.api.text.detokenizer import TokenBytes
from lorakeet.api.text.stop_strings import StopStringMatcher
from lorakeet.engine.messages import Logprobs, Token

Finish = Literal["stop", "length"]


class Scored(Struct):
    """A token with its log-probabilities, and the index in the choice's text at which it starts."""

    token: int
    logprobs: Logprobs | None
    """None for the first token of a prompt."""
    offset: int


class Delta(Struct):
    """A choice's output since the last `take`. A response that is not streamed has one for each choice."""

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
        self._detokenizer = pieces.detokenizer(prompt.context)
        self._stop_matcher = StopStringMatcher(stops) if (stops := body.stop_strings) else None
        self._exempt = 0
        """How many pending characters were generated within `min_tokens`, and so cannot stop the choice."""
        self._texts = [prompt.echo]
        self._offset = len(prompt.echo)
        self._scored: list[Scored] = []

    def score_prompt(self, logprobs: list[Logprobs]) -> None:
        self._scored += map(Scored, self._prompt.tokens, [None, *logprobs], self._prompt.offsets)

    def add(self, event: Token) -> None:
        body = self._body
        if body.max_tokens == 0:  # the engine always generates at least one token
            self.finish = "length"
            return
        self.tokens += 1
        self.finish = finish = event.finish
        detokenizer = self._detokenizer
        if event.logprobs:
            self._scored.append(Scored(event.token, event.logprobs, self._offset + len(detokenizer.pending)))
        shown = finish != "stop" or body.include_stop_str_in_output
        text = detokenizer.add(event.token) if shown else ""
        if finish:
            text += detokenizer.flush()
        if event.logprobs:
            self._offset += len(text)
        if matcher := self._stop_matcher:
            if self.tokens <= body.min_tokens:
                self._exempt = len(detokenizer.pending)
            else:
                if detokenizer.pending or self._exempt:
                    text = self._with_pending(matcher, text)
                text, stop, _ = matcher.feed(text)
                if stop:
                    self.finish = "stop"
                    text += stop if body.include_stop_str_in_output else ""
                elif finish:
                    text += matcher.held
        self._texts.append(text)

    def _with_pending(self, matcher: StopStringMatcher, text: str) -> str:
        """Returns the text to search, which includes the detokenizer's pending text if that ends the choice.

        With SentencePiece a newline is often a byte token, and so pending. It must still stop at once.
        """
        pending = "" if self.finish else self._detokenizer.pending
        if matcher.would_stop((text + pending)[self._exempt :]):
            text += pending
        exempt, text = text[: self._exempt], text[self._exempt :]
        self._texts.append(exempt)
        self._exempt -= len(exempt)
        return text

    def take(self) -> Delta:
        delta = Delta(self.index, "".join(self._texts), self._scored, self.finish)
        self._texts, self._scored = [], []
        return delta
