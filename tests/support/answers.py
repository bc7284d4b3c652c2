"""A chat's plan without a model: its prompt, what its grammar allows, and how its answer is parsed."""

import functools
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from lorakeet.api.bodies import Conversation, StructuredOutputs
from lorakeet.api.text.pieces import Arguments, CallStart, Reasoning, Text
from lorakeet.api.text.planning import plan_chat
from lorakeet.api.text.reader import TextConfigReader
from lorakeet.api.text.settings import TextSettings
from lorakeet.engine.structured.tokenizer_json import for_llguidance
from tests.support import tiny
from tests.support.chat_templates import AGENT_TEMPLATES, TEMPLATES

ADDED_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function_calls>", "</function_calls>"]
SPECIAL_TOKENS = [
    *("<|python_tag|>", "<|tool_call|>", "[TOOL_CALLS]", "[THINK]", "[/THINK]"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
]


@functools.cache
def _tokenizer(marker_tokens):
    tokenizer = tiny.byte_tokenizer()
    if marker_tokens:
        tokenizer.add_tokens(ADDED_TOKENS)
        tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    index = LLTokenizer(
        for_llguidance(tokenizer.backend_tokenizer.to_str()), eos_token=tokenizer.eos_token_id
    )
    return tokenizer, index


@functools.cache
def _text_config(template, marker_tokens, model_type, settings):
    source = AGENT_TEMPLATES.get(template) or TEMPLATES.get(template) or template
    with tempfile.TemporaryDirectory() as folder:
        _tokenizer(marker_tokens)[0].save_pretrained(folder)
        Path(folder, "chat_template.jinja").write_text(source)
        Path(folder, "config.json").write_text(json.dumps({"model_type": model_type}))
        return TextConfigReader(Path(folder), TextSettings(**json.loads(settings))).base


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)
    """Each call's name and arguments, which are parsed unless a call is broken."""
    broken: bool = False


class Chat:
    """Markers are tokens of their own, or with `marker_tokens=False` plain text, as in some vocabularies."""

    def __init__(
        self,
        template,
        *,
        marker_tokens=True,
        model_type="olmo3",
        settings=None,
        form=None,
        always_split=False,
        **body,
    ):
        self.config = _text_config(template, marker_tokens, model_type, json.dumps(settings or {}))
        self.tokenizer, self._index = _tokenizer(marker_tokens)
        conversation = Conversation(**{"messages": [{"role": "user", "content": "Q"}]} | body)
        form = form and StructuredOutputs(**form)
        plan = plan_chat(conversation, form, self.config, always_split=always_split)
        self.prompt, self.grammar, self.output = plan.prompt, plan.grammar, plan.output

    def pieces(self, chunks):
        if not self.output:
            return [Text(chunk) for chunk in chunks if chunk], False
        parser = self.output.parser()
        pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.feed("", last=True)
        return pieces, parser.called

    def parse(self, chunks):
        pieces, called = self.pieces([chunks] if isinstance(chunks, str) else chunks)
        answer, previous = Answer(), None
        for piece in pieces:
            if isinstance(piece, CallStart):
                assert piece.index == len(answer.calls)
                answer.calls.append((piece.name, ""))
            elif isinstance(piece, Arguments):
                assert isinstance(previous, CallStart | Arguments)
                assert previous.index == piece.index
                answer.calls[-1] = (answer.calls[-1][0], answer.calls[-1][1] + piece.text)
            elif isinstance(piece, Reasoning):
                answer.reasoning += piece.text
            else:
                answer.text += piece.text
            assert isinstance(piece, CallStart) or piece.text
            previous = piece
        if called:
            answer.calls = [(name, _json_or_text(arguments)) for name, arguments in answer.calls]
        answer.broken = bool(answer.calls) and not called
        return answer

    def parse_tokens(self, ids):
        """As the server does, which skips the special tokens that the parser does not ask for."""
        pieces = self.config.tokenizer.without_special(self.output.markers if self.output else frozenset())
        detokenizer = pieces.detokenizer(None)
        return self.parse([*map(detokenizer.add, ids), detokenizer.flush()])

    def matcher(self):
        matcher = LLMatcher(self._index, self.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, *texts):
        """Each text is encoded by itself, so a marker that is cut in two is spelled out."""
        matcher = self.matcher()
        for token in (token for text in texts for token in self.tokenizer.encode(text)):
            if not _is_allowed(matcher, token):
                return False
            matcher.consume_token(token)
        return matcher.is_accepting()

    def sample(self, rng):
        """The tokens of a random answer that the grammar allows. It favours those that end something."""
        matcher, ids = self.matcher(), []
        endings = [self.tokenizer.encode(text)[0] for text in '"]})\n,']
        markers = self.output.markers if self.output else ()
        spellings = [[self.tokenizer.encode(character)[0] for character in each] for each in sorted(markers)]
        spellings += [self.tokenizer.encode(each) for each in sorted(markers)] + [[each] for each in endings]
        while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.3)):
            allowed = sorted(_allowed(matcher) - self.config.stop_tokens)
            assert not matcher.is_error(), matcher.get_error()
            assert len(ids) < 5000, self.tokenizer.decode(ids[:300])
            if not allowed:
                break
            fitting = [each for each in spellings if each[0] in allowed]
            for token in rng.choice(fitting) if fitting and rng.random() < 0.6 else [rng.choice(allowed)]:
                if not _is_allowed(matcher, token):
                    break
                matcher.consume_token(token)
                ids.append(token)
        assert matcher.is_accepting()
        return ids


def _is_allowed(matcher, token):
    return matcher.compute_bitmask()[token // 8] >> token % 8 & 1


def _allowed(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return set(np.flatnonzero(bits).tolist())


def _json_or_text(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}
