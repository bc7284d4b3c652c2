"""Grammars in the step loop, with the real grammar workers."""

import re

import pytest
from llguidance import LLMatcher

from lorakeet.engine.messages import SchedulerStats, Token
from lorakeet.engine.structured.manager import GrammarManager
from tests.support import tiny
from tests.support.engine import answers, drain, generate, prompt, request, running

PATTERN = "[a-f]{6}-[0-9]{6}"


def constrained(seed):
    grammar = LLMatcher.grammar_from_regex(PATTERN)
    sampling = {"temperature": 1.0, "frequency_penalty": 1.0, "seed": seed, "stop_token_ids": (2,)}
    return request(prompt(20, seed), max_tokens=20, grammar=grammar, **sampling)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_late_bitmask_pauses_only_its_own_sequence_and_changes_no_answer(tiny_model, monkeypatch, overlap):
    advance, withheld = GrammarManager.advance, {}

    def advance_all_but_one(self, tokens):
        if late.id in tokens:
            withheld[self] = {late.id: tokens.pop(late.id)}
        advance(self, tokens)

    def batch():
        return [constrained(0), constrained(1), request(prompt(9), max_tokens=300)]

    with running(tiny_model) as engine:
        engine.step_loop.overlap = overlap
        expected = generate(engine, batch())
        late, punctual, plain = requests = batch()
        monkeypatch.setattr(GrammarManager, "advance", advance_all_but_one)
        for one in requests:
            engine.send(one)
        events = []
        while not (withheld and all(answer.finish for answer in answers([punctual, plain], events))):
            events += engine.step()
        assert sum(isinstance(event, Token) and event.id == late.id for event in events) == 1
        monkeypatch.undo()
        advance(*withheld.popitem())
        events += drain(engine)
    found = answers(requests, events)
    assert [answer.tokens for answer in found] == [answer.tokens for answer in expected]
    assert re.fullmatch(PATTERN, tiny.byte_tokenizer().decode(found[0].tokens[:-1]))
    assert [event for event in events if isinstance(event, SchedulerStats)][-1].kv_usage == 0
