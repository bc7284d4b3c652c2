"""The grammar manager with its real processes, against llguidance run directly."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from transformers import AutoTokenizer

from lorakeet.engine.structured.manager import GrammarManager
from tests.support import costly, tiny, tokenizer_kinds
from tests.support.processes import children, descendants, is_gone

SIZE, EOS = 300, 2
LIST = costly.as_grammar({"type": "array", "items": {"enum": ["ab", "cd", 7]}, "minItems": 200})
SLOW_LATER = f'start: "x" /b{costly.NESTED_REPEATS}/ | "y"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.byte_tokenizer(SIZE).save_pretrained(folder)
    return folder


@pytest.fixture
def manager(folder):
    manager = GrammarManager(folder, SIZE, [EOS], threads=4)
    yield manager
    manager.close()


def grammar_processes():
    """The supervisor, its fork servers, and their workers."""
    return [
        pid
        for child in children(os.getpid())
        if b"structured.supervisor" in Path(f"/proc/{child}/cmdline").read_bytes()
        for pid in (child, *descendants(child))
    ]


def workers():
    return [pid for server in children(grammar_processes()[0]) for pid in children(server)]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def results(manager, ids):
    news = {}
    while not set(ids) <= set(news):
        more = manager.poll(60)
        assert more
        news |= dict(more)
    return news


def allowed(bitmask):
    return np.flatnonzero(np.unpackbits(bitmask.view(np.uint8), bitorder="little")).tolist()


class Followers:
    """Requests that take random allowed tokens. Each bitmask is compared with llguidance's own."""

    def __init__(self, manager, folder, ids):
        tokenizer = LLTokenizer((folder / "tokenizer.json").read_text(), n_vocab=SIZE, eos_token=EOS)
        self.manager, self.random, self.others = manager, random.Random(0), {}
        self.matchers = {id: LLMatcher(tokenizer, LIST) for id in ids}
        for id in ids:
            manager.add(id, LIST, None, SIZE, ())

    def step(self):
        news, tokens = results(self.manager, self.matchers), {}
        for id, matcher in self.matchers.items():
            assert news.pop(id) is None
            expected = allowed(np.frombuffer(matcher.compute_bitmask(), np.int32))
            assert allowed(self.manager.bitmask(id)) == expected
            tokens[id] = self.random.choice([t for t in expected if t != CLOSING_BRACKET] or expected)
            matcher.consume_token(tokens[id])
        self.manager.advance(tokens)
        self.others |= news


def token(character):
    return tiny.byte_tokenizer().convert_tokens_to_ids(character)


CLOSING_BRACKET = token("]")


def test_no_process_starts_before_the_first_grammar_and_none_outlives_close(manager):
    assert manager.poll(60) == [] and grammar_processes() == []
    manager.remove(5)
    manager.add(1, LIST, None, SIZE, ())
    assert results(manager, [1]) == {1: None}
    started = grammar_processes()
    manager.close()
    wait_for(lambda: all(map(is_gone, started)))


def test_the_manager_loads_neither_torch_nor_llguidance():
    code = "import sys, lorakeet.engine.structured.manager; print({'torch', 'llguidance'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_bitmasks_stay_right_when_workers_and_fork_servers_are_killed(manager, folder):
    followers = Followers(manager, folder, range(12))
    for step in range(60):
        followers.step()
        if step in (10, 50):
            os.kill(workers()[-1], signal.SIGKILL)
        if step == 30:
            os.kill(children(grammar_processes()[0])[0], signal.SIGKILL)


def test_stop_tokens_are_allowed_only_when_the_grammar_accepts(manager):
    manager.add(1, "start: /ab?/", None, SIZE, (0,))
    results(manager, [1])
    assert allowed(manager.bitmask(1)) == [token("a")]
    for next_token in (token("a"), 0):
        manager.advance({1: next_token})
        assert results(manager, [1]) == {1: None}
        assert allowed(manager.bitmask(1)) == [0, EOS, token("b")]
    manager.advance({1: token("z")})
    assert "cannot be followed" in results(manager, [1])[1]


def test_an_adapter_gets_its_own_vocabulary_only_if_its_tokens_differ(manager, folder, tmp_path):
    tokenizer = tiny.byte_tokenizer(SIZE)
    tokenizer.save_pretrained(tmp_path / "same")
    tokenizer.add_tokens(["<tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "more")
    for id, adapter in enumerate([None, str(tmp_path / "same"), str(tmp_path)]):
        manager.add(id, LIST, adapter, SIZE, ())
    assert results(manager, range(3)) == dict.fromkeys(range(3))
    assert len(children(grammar_processes()[0])) == 1
    manager.add(3, "start: <tool_call>", str(tmp_path / "more"), SIZE + 1, ())
    assert results(manager, [3]) == {3: None}
    assert allowed(manager.bitmask(3)) == [SIZE]


@pytest.mark.parametrize("save", [tokenizer_kinds.sentencepiece_alone, tokenizer_kinds.vocab_and_merges])
def test_an_adapter_with_another_vocabulary_in_an_older_format_gets_its_own(manager, tmp_path, save):
    save(tmp_path)
    tokenizer, tokens = AutoTokenizer.from_pretrained(tmp_path), []
    manager.add(1, 'start: "Hello world"', str(tmp_path), 1000, ())
    while results(manager, [1]) == {1: None} and (choices := allowed(manager.bitmask(1))) != [EOS]:
        tokens.append(choices[-1])
        manager.advance({1: tokens[-1]})
    assert tokenizer.decode(tokens) == "Hello world"


@pytest.mark.parametrize(
    "content", ["{", json.dumps({"model": {"vocab": {}}, "added_tokens": [{"id": 2**31, "content": "x"}]})]
)
def test_a_broken_tokenizer_fails_only_its_adapter(manager, tmp_path, content):
    (tmp_path / "tokenizer.json").write_text(content)
    manager.add(1, LIST, str(tmp_path), SIZE, ())
    manager.add(2, LIST, None, SIZE, ())
    news = results(manager, [1, 2])
    assert "this model's tokenizer" in news[1] and news[2] is None


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("start: (", "the grammar cannot be enforced"),
        (costly.as_grammar(costly.ref_chain(3000)), "SIGSEGV"),
        (costly.as_grammar(costly.HUGE_MULTIPLE), "the limit of"),
    ],
    ids=["invalid", "crash", "allocation"],
)
def test_a_costly_grammar_fails_alone_and_is_compiled_once(manager, folder, grammar, message):
    followers = Followers(manager, folder, range(3))
    for id in range(100, 228):
        manager.add(id, grammar, None, SIZE, ())
    for _ in range(50):
        followers.step()
    news = followers.others | results(manager, {*range(3), *range(100, 228)} - set(followers.others))
    assert all(message in news[id] for id in range(100, 228))
    before = workers()
    manager.add(300, grammar, None, SIZE, ())
    assert results(manager, [300]) == {300: news[100]} and workers() == before


def test_a_slow_bitmask_holds_nobody_else_and_ends_with_its_request(manager, folder):
    def dedicated():
        return [pid for pid in workers() if os.getpriority(os.PRIO_PROCESS, pid) > os.nice(0)]

    followers = Followers(manager, folder, range(2))
    manager.add(9, SLOW_LATER, None, SIZE, ())
    while 9 not in followers.others:
        followers.step()
    assert followers.others.pop(9) is None
    manager.advance({9: token("x")})
    wait_for(dedicated)
    for _ in range(20):
        followers.step()
    assert followers.others == {}
    (busy,) = dedicated()
    manager.remove(9)
    wait_for(lambda: is_gone(busy))
    followers.step()


def test_requests_fail_when_the_supervisor_dies_and_later_ones_are_served(manager):
    manager.add(1, LIST, None, SIZE, ())
    results(manager, [1])
    os.kill(grammar_processes()[0], signal.SIGKILL)
    assert "SIGKILL" in results(manager, [1])[1]
    manager.add(1, LIST, None, SIZE, ())
    assert results(manager, [1]) == {1: None}
