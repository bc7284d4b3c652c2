"""One choice of a response: turns a sequence's tokens into typed pieces, and applies its stop strings."""

from lorakeet.api.inference.events import Delta, Finish, Scored, Usage
from lorakeet.api.inference.preprocess import Prompt
from lorakeet.api.inference.request import GenerationRequest, RawPrompts
from lorakeet.api.text.detokenizer import TokenBytes
from lorakeet.api.text.output import OutputFormat, OutputParser
from lorakeet.api.text.pieces import Arguments, CallStart, Piece, Reasoning, Text
from lorakeet.api.text.stop_strings import StopStringMatcher
from lorakeet.engine.messages import Logprobs, Token


class Choice:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        request: GenerationRequest,
        pieces: TokenBytes,
        usage: Usage,
        output: OutputFormat | None = None,
    ) -> None:
        """Adds its tokens to `usage`. With no `output`, the answer is plain text."""
        self.index = index
        self.tokens = 0
        self.finish: Finish | None = None
        self._prompt = prompt
        self._request = request
        self._options = request.options
        self._usage = usage
        self._detokenizer = pieces.detokenizer(prompt.context)
        self._parser = output.parser() if output else None
        self._stop_matcher = StopStringMatcher(stops) if (stops := request.options.stop_strings) else None
        self._stopped_by: str | int | None = None
        self._exempt = 0
        """How many pending characters were generated within `min_tokens`, and so cannot stop the choice."""
        self._called = False
        self._offset = len(prompt.echo)
        self._is_first_delta = True
        self._prompt_logprobs: list[Logprobs] | None = None
        self._token_ids: list[int] = []
        self._scored: list[Scored] = []
        self._undecided: list[Scored] = []
        """Tokens that have not been parsed into a piece yet, where only those of text are reported."""
        self._pieces: list[Piece] = []
        self._run: Reasoning | Arguments | None = None
        self._texts = [prompt.echo]
        """The parts of the last piece, which is like `_run`, or text if that is None."""

    def score_prompt(self, logprobs: list[Logprobs]) -> None:
        request = self._request
        if request.prompt_logprobs is not None:
            self._prompt_logprobs = logprobs
        if isinstance(request.input, RawPrompts) and request.input.echo and request.logprobs is not None:
            self._scored += map(Scored, self._prompt.tokens, [None, *logprobs], self._prompt.offsets)

    def add(self, event: Token) -> None:
        options = self._options
        if options.max_tokens == 0:  # the engine always generates at least one token
            self.finish = "length"
            return
        self.tokens += 1
        self._usage.output_tokens += 1
        self.finish = finish = event.finish
        if self._request.return_token_ids:
            self._token_ids.append(event.token)
        detokenizer = self._detokenizer
        shown = finish != "stop" or options.include_stop_str_in_output
        if event.logprobs and (shown or not self._request.text_logprobs_only):
            scored = self._undecided if self._parser and self._request.text_logprobs_only else self._scored
            scored.append(Scored(event.token, event.logprobs, self._offset + len(detokenizer.pending)))
        text = detokenizer.add(event.token) if shown else ""
        if finish:
            text += detokenizer.flush()
            if finish == "stop" and event.token in options.stop_token_ids:
                self._stopped_by = event.token
        if self._parser:
            self._parse(self._parser, text)
            return
        if event.logprobs:
            self._offset += len(text)
        if matcher := self._stop_matcher:
            if self.tokens <= options.min_tokens:
                self._exempt = len(detokenizer.pending)
            else:
                if detokenizer.pending or self._exempt:
                    text = self._with_pending(matcher, text)
                text = self._until_stop(matcher, text) + (matcher.held if finish else "")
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

    def _until_stop(self, matcher: StopStringMatcher, text: str) -> str:
        text, stop, _ = matcher.feed(text)
        if not stop:
            return text
        self.finish, self._stopped_by = "stop", stop
        return text + stop if self._options.include_stop_str_in_output else text

    def _parse(self, parser: OutputParser, text: str) -> None:
        """Stop strings apply to text alone, so they never cut the thinking or a call's arguments."""
        matcher = self._stop_matcher if self.tokens > self._options.min_tokens else None
        was_thinking = parser.thinking
        pieces = parser.feed(text, self.finish is not None)
        if was_thinking or parser.thinking:
            self._usage.reasoning_tokens += 1
            self._undecided.clear()
        for piece in pieces:
            if isinstance(piece, Text):
                self._add_text(self._until_stop(matcher, piece.text) if matcher else piece.text)
                if matcher and isinstance(self._stopped_by, str):
                    self.finish = "tool_calls" if self._called else "stop"
                    return
            else:
                self._release_held_text()
                self._undecided.clear()
                self._add_other(piece)
        if self.finish:
            self._release_held_text()
            if self.finish == "stop" and parser.called:
                self.finish = "tool_calls"

    def _release_held_text(self) -> None:
        if (matcher := self._stop_matcher) and matcher.held:
            self._add_text(matcher.held)
            matcher.held = ""

    def _add_text(self, text: str) -> None:
        if not text:
            return
        if self._run:
            self._end_run()
            self._run = None
        if self._undecided:
            self._scored += self._undecided
            self._undecided.clear()
        self._texts.append(text)
        self._offset += len(text)

    def _add_other(self, piece: Reasoning | CallStart | Arguments) -> None:
        if isinstance(piece, CallStart):
            self._end_run()
            self._pieces.append(piece)
            self._run, self._called = None, True
        elif isinstance(piece, Arguments) or self._options.include_reasoning:
            if type(piece) is not type(self._run):
                self._end_run()
                self._run = piece
            self._texts.append(piece.text)

    def _end_run(self) -> None:
        text, self._texts = "".join(self._texts), []
        if not text:
            return
        if not self._run:
            self._pieces.append(Text(text))
        elif isinstance(self._run, Reasoning):
            self._pieces.append(Reasoning(text))
        else:
            self._pieces.append(Arguments(self._run.index, text))

    def take(self) -> Delta:
        self._end_run()
        delta = Delta(self.index, self._pieces, self._scored, self._token_ids, self.finish, self._stopped_by)
        self._pieces, self._scored, self._token_ids = [], [], []
        if self._is_first_delta:
            delta.prompt, delta.prompt_logprobs = self._prompt.tokens, self._prompt_logprobs
            self._is_first_delta, self._prompt_logprobs = False, None
        return delta
