"""Token ids and text equal transformers', for base models and adapters, streamed and whole."""

import asyncio
import codecs
import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from llguidance import LLMatcher, LLTokenizer
from transformers import AddedToken, AutoTokenizer

from lorakeet.api.errors import ApiError
from lorakeet.api.inference.choice import Choice
from lorakeet.api.inference.events import Usage
from lorakeet.api.inference.preprocess import ModelLimits, prepare_request
from lorakeet.api.inference.protocols.completions import Completion
from lorakeet.api.text import loading
from lorakeet.api.text.config_cache import TextConfigCache
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.common.errors import AdapterError
from lorakeet.engine.messages import AdapterRef, Logprobs, Token
from lorakeet.engine.structured.tokenizer_json import for_llguidance
from tests.api.script import REAL_MODEL
from tests.support.tokenizer_kinds import KINDS, edit_json, sentencepiece_named

NEW_TOKENS = ["<think>", "SELECT", "[PAD]", "<|done|>", "▁▁▁", "é", "Ġx", "  ", "a b", "東京", "the", "Big"]
FRAGMENTS = [*NEW_TOKENS, "Hello", " world", " ", "    ", "\n", " .", " n't", " ' ", "🦜", "<s>", "</s>", "▁"]
SETTINGS = {
    "add_bos_token": [True, False],
    "add_eos_token": [True, False],
    "add_prefix_space": [True, False],
    "legacy": [True, False],
    "split_special_tokens": [True, False],
    "clean_up_tokenization_spaces": [True, False],
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": [True],
    "eos_token": ["<|done|>", {"__type": "AddedToken", "content": "<unk>", "lstrip": True}],
    "bos_token": [None, "</s>"],
    "image_token": ["<think>"],
    "additional_special_tokens": [["SELECT", "the"]],
    "model_max_length": [4],
    "tokenizer_class": ["PreTrainedTokenizerFast"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        KINDS[kind](folder)
    return folders


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


def read_base(folder):
    return Tokenizer(through_pickle(loading.read_base(folder)[0]))


def read_adapter(folder, base):
    spec, summary = loading.read_base(base)
    return Tokenizer(through_pickle(loading.read_adapter(folder, through_pickle(summary))), Tokenizer(spec))


def streamed(pieces, ids, prompt=()):
    detokenizer = pieces.detokenizer(pieces.context(prompt))
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush()


def assert_agrees(ours, theirs, rng, cases=30):
    assert ours.spec.special_tokens == theirs.special_tokens_map
    prompt = theirs.encode("Hello world", add_special_tokens=False)
    size = len(theirs)
    for _ in range(cases):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 8)))
        for add_special_tokens in (False, True):
            ids = theirs.encode(text, add_special_tokens=add_special_tokens)
            assert ours.encode(text, add_special_tokens) == ids, text
        # A model can write any id, also one past the tokenizer's last, and can stop inside a character.
        for _ in range(rng.randint(0, 3)):
            ids.insert(rng.randint(0, len(ids)), rng.choice([rng.randrange(size), size - rng.randint(-1, 9)]))
        ids = ids[: rng.choice([None, rng.randint(0, len(ids))])]
        assert ours.decode(ids) == theirs.decode(ids)
        for skip, pieces in [(False, ours.pieces), (True, ours.without_special())]:
            assert streamed(pieces, ids) == theirs.decode(ids, skip_special_tokens=skip), ids
            whole = theirs.decode(prompt + ids, skip_special_tokens=skip)
            assert theirs.decode(prompt) + streamed(pieces, ids, prompt) == whole, ids


@pytest.mark.parametrize("kind", KINDS)
def test_every_id_decodes_as_in_transformers(saved, kind):
    ours, theirs = read_base(saved[kind]), AutoTokenizer.from_pretrained(saved[kind])
    assert_agrees(ours, theirs, random.Random(0), cases=200)
    prompt = theirs.encode("Hello", add_special_tokens=False)
    for id in range(len(theirs) + 1):
        assert streamed(ours.pieces, [id]) == theirs.decode([id])
        assert theirs.decode(prompt) + streamed(ours.pieces, [id], prompt) == theirs.decode([*prompt, id])


def change_as_a_trainer_might(folder, rng):
    config = folder / "tokenizer_config.json"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
    added = {
        text: {flag: rng.random() < 0.4 for flag in flags}
        for text in rng.sample(NEW_TOKENS, rng.randint(0, 4))
    }
    ids = {text: len(tokenizer) + number for number, text in enumerate(added)}
    match rng.choice(["save_pretrained", "save_pretrained", "config", "legacy files"]):
        case "save_pretrained":
            tokenizer.add_tokens([AddedToken(text, **options) for text, options in added.items()])
            tokenizer("Trainers leave this set.", truncation=True, max_length=3)
            tokenizer.save_pretrained(folder)
        case "config":
            edit_json(
                config, added_tokens_decoder={ids[text]: {"content": text} | added[text] for text in added}
            )
        case "legacy files":
            edit_json(folder / "added_tokens.json", **ids)
            edit_json(folder / "special_tokens_map.json", pad_token=rng.choice(NEW_TOKENS))
    names = rng.sample(list(SETTINGS), rng.randint(0, 3))
    if not (folder / "tokenizer.json").exists():
        names = [name for name in names if name != "tokenizer_class"]
    edit_json(config, **{name: rng.choice(SETTINGS[name]) for name in names})


@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_and_saved_settings_count_as_in_transformers(saved, kind, tmp_path):
    for seed in range(12):
        rng = random.Random(f"{kind} {seed}")
        folder = shutil.copytree(saved[kind], tmp_path / str(seed))
        change_as_a_trainer_might(folder, rng)
        theirs = AutoTokenizer.from_pretrained(folder)
        assert_agrees(read_base(folder), theirs, rng)
        assert_agrees(read_adapter(folder, saved[kind]), theirs, rng)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapters_tokenizer_may_be_of_another_kind_than_the_bases(saved, kind):
    ours = read_adapter(saved[kind], saved["byte_level"])
    assert_agrees(ours, AutoTokenizer.from_pretrained(saved[kind]), random.Random(1))


def test_an_adapter_shares_a_published_vocabulary_and_leaves_the_base_unchanged(tmp_path):
    folder = Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt"]))
    theirs = AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    theirs.add_tokens([AddedToken("<think>", lstrip=True), "SELECT"])
    theirs.add_special_tokens({"pad_token": "[PAD]", "eos_token": "<|done|>"})
    theirs.save_pretrained(tmp_path)
    base_spec, summary = loading.read_base(folder)
    base, spec = Tokenizer(base_spec), loading.read_adapter(tmp_path, summary)
    assert spec.shares_vocabulary
    assert len(pickle.dumps(spec)) < 20_000
    assert_agrees(Tokenizer(spec, base), AutoTokenizer.from_pretrained(tmp_path), random.Random(0))
    assert_agrees(base, AutoTokenizer.from_pretrained(folder), random.Random(0))


@pytest.mark.parametrize("change", [{"merges": []}, {"ignore_merges": True}])
def test_the_same_vocabulary_with_another_model_is_not_shared(saved, tmp_path, change):
    folder = shutil.copytree(saved["byte_level"], tmp_path / "adapter")
    parts = json.loads((folder / "tokenizer.json").read_text())
    parts["model"] |= change
    (folder / "tokenizer.json").write_text(json.dumps(parts, indent=2, ensure_ascii=False))
    ours = read_adapter(folder, saved["byte_level"])
    assert not ours.spec.shares_vocabulary
    assert_agrees(ours, AutoTokenizer.from_pretrained(folder), random.Random(0))


@pytest.mark.parametrize("kind", ["llama", "sentencepiece_alone", "vocab_and_merges", "metaspace"])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_an_adapters_settings_alone_apply_on_top_of_the_bases(saved, tmp_path, kind, file):
    whole = tmp_path / "whole"
    AutoTokenizer.from_pretrained(saved[kind]).save_pretrained(whole)
    for folder in (tmp_path, whole):
        edit_json(folder / file, eos_token="<|done|>")
    assert_agrees(read_adapter(tmp_path, saved[kind]), AutoTokenizer.from_pretrained(whole), random.Random(0))


def test_a_tokenizer_json_alone_keeps_its_added_tokens_and_gets_the_bases_names(saved, tmp_path):
    theirs = AutoTokenizer.from_pretrained(saved["llama"])
    theirs.add_tokens(["SELECT"])
    theirs.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_agrees(read_adapter(tmp_path, saved["llama"]), theirs, random.Random(0))


@pytest.mark.parametrize("split", [False, True])
def test_files_that_disagree_on_whether_a_token_is_special_count_as_in_transformers(saved, tmp_path, split):
    tokenizer = AutoTokenizer.from_pretrained(saved["byte_level"])
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    not_special = {len(tokenizer) - 1: {"content": "<think>", "special": False}}
    edit_json(
        tmp_path / "tokenizer_config.json", added_tokens_decoder=not_special, split_special_tokens=split
    )
    for ours in (read_base(tmp_path), read_adapter(tmp_path, saved["byte_level"])):
        assert_agrees(ours, AutoTokenizer.from_pretrained(tmp_path), random.Random(0))


@pytest.mark.parametrize(
    "setting",
    [
        {"model_max_length": float("inf")},
        {"gguf_file": "model.gguf"},
        {"fast_tokenizer_files": ["tokenizer.json"]},
    ],
)
def test_a_setting_that_has_no_effect_in_transformers_is_accepted(saved, tmp_path, setting):
    folder = shutil.copytree(saved["byte_level"], tmp_path / "own")
    edit_json(folder / "tokenizer_config.json", **setting)
    for ours in (
        TextConfigCache(folder, threads=1).base.tokenizer,
        read_adapter(folder, saved["byte_level"]),
    ):
        assert_agrees(ours, AutoTokenizer.from_pretrained(folder), random.Random(0))


def test_sentencepiece_bpe_model_is_read(saved, tmp_path):
    sentencepiece_named(tmp_path, "sentencepiece.bpe.model", tokenizer_class="XLMRobertaTokenizer")
    for ours in (read_base(tmp_path), read_adapter(tmp_path, saved["byte_level"])):
        assert_agrees(ours, AutoTokenizer.from_pretrained(tmp_path), random.Random(0))


def test_byte_order_marks_change_nothing(saved, tmp_path):
    for file in saved["vocab_and_merges"].iterdir():
        (tmp_path / file.name).write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    theirs = AutoTokenizer.from_pretrained(saved["vocab_and_merges"])
    assert_agrees(read_base(tmp_path), theirs, random.Random(0))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer_config.json", '{"sanitize_control_tokens": true}', "sanitize_control_tokens is not"),
        (
            "tokenizer_config.json",
            '{"fast_tokenizer_files": ["tokenizer.4.0.json"]}',
            "fast_tokenizer_files is not",
        ),
        ("tokenizer_config.json", '{"gguf_file": "model.gguf"}', "gguf_file is not"),
        ("tokenizer_config.json", '{"tokenizer_class": "ByT5Tokenizer"}', "tokenizer_class ByT5Tokenizer"),
        ("tokenizer.model", "IQ== 0\nIg== 1\n", "tokenizer.model is not a SentencePiece model"),
        ("added_tokens.json", "[", "added_tokens.json: "),
    ],
)
def test_a_refusal_names_the_file_or_setting(saved, tmp_path, file, content, cause):
    folder = shutil.copytree(saved["sentencepiece_alone"], tmp_path / "own")
    (folder / file).write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_base(folder)
    with pytest.raises(ValueError, match=cause):
        read_adapter(folder, saved["llama"])


def complete(folder, answer, **fields):
    """Feeds a choice the tokens that spell the answer. Returns its text, its token count and its offsets."""
    text_config, request = TextConfigCache(folder, 1).base, Completion(**{"prompt": "Hello"} | fields).request
    (prompt,) = prepare_request(request, text_config, ModelLimits(context=99, vocabulary=999)).prompts
    choice = Choice(0, prompt, request, text_config.tokenizer.without_special(), Usage(0))
    for number, token in enumerate(answer, 1):
        if not choice.finish:
            finish = "length" if number == len(answer) else None
            id = text_config.tokenizer.token_id(token)
            choice.add(Token(id=0, token=id, logprobs=Logprobs(chosen=0.0, top=[]), finish=finish))
    delta = choice.take()
    return (
        "".join(piece.text for piece in delta.pieces),
        choice.tokens,
        [each.offset for each in delta.scored],
    )


def test_gemmas_indentation_is_spaces(saved):
    assert complete(saved["gemma"], ["▁▁▁▁", "x"])[0] == "    x"


NEWLINE, E_ACUTE = ["<0x0A>"], ["<0xC3>", "<0xA9>"]


@pytest.mark.parametrize(
    ("answer", "fields", "expected"),
    [
        (["▁", "x", *E_ACUTE, *NEWLINE, "x"], {}, (" xé\nx", 6, [0, 1, 2, 2, 3, 4])),
        (["▁", "x"], {"prompt": ""}, ("x", 2, [0, 0])),
        (["x", *NEWLINE, "x", "x"], {"stop": "\n"}, ("x", 2, [0, 1])),
        ([*E_ACUTE, *NEWLINE, "x"], {"stop": "\n"}, ("é", 3, [0, 0, 1])),
        ([*NEWLINE, "x", *NEWLINE, "x"], {"stop": "\n", "min_tokens": 1}, ("\nx", 3, [0, 1, 2])),
        ([*NEWLINE, *NEWLINE, "x"], {"stop": "\n", "min_tokens": 1}, ("\n", 2, [0, 1])),
    ],
)
def test_a_sentencepiece_answer_continues_its_prompt_and_stops_at_once(saved, answer, fields, expected):
    assert complete(saved["llama"], answer, **fields) == expected


def test_a_prompt_of_ids_is_echoed_as_transformers_decodes_it(saved):
    ids = AutoTokenizer.from_pretrained(saved["llama"]).encode("Hello 🦜", add_special_tokens=False)
    assert complete(saved["llama"], ["x"], prompt=ids, echo=True)[0] == "Hello 🦜x"


def test_code_llamas_fill_token_is_refused_by_name(saved):
    with pytest.raises(ApiError, match="fill_token"):
        complete(saved["code_llama"], ["x"], prompt="a <FILL_ME> b")


@pytest.mark.parametrize(
    "kind", ["byte_level", "vocab_and_merges", "llama", "gemma", "sentencepiece_alone", "unigram_alone"]
)
def test_a_grammar_gets_exactly_its_text_whatever_the_tokenizer_normalizes(saved, tmp_path, kind):
    theirs = AutoTokenizer.from_pretrained(saved[kind])
    theirs.add_tokens([AddedToken("SELECT", lstrip=True, rstrip=True, normalized=False), "<think>"])
    theirs.save_pretrained(tmp_path)
    text, rng = " a    b\ne\u0301🦜  SELECT  <b>the</b><think>", random.Random(0)
    for ours in (read_base(saved[kind]), read_adapter(tmp_path, saved[kind])):
        vocabulary = LLTokenizer(for_llguidance(ours.to_json()), eos_token=ours.token_id("</s>"))
        matcher, ids = (
            LLMatcher(
                vocabulary, LLMatcher.grammar_from_lark(f"start: {json.dumps(text, ensure_ascii=False)}")
            ),
            [],
        )
        while not matcher.is_stopped():
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            ids.append(int(rng.choice(allowed.nonzero()[0])))
            matcher.consume_token(ids[-1])
        assert streamed(ours.without_special(), ids, ours.encode("Hello", False)) == text


def test_structured_output_names_a_decoder_that_it_cannot_use(saved):
    with pytest.raises(ValueError, match="not WordPiece"):
        for_llguidance(read_base(saved["wordpiece"]).to_json())


@pytest.mark.parametrize("base", ["byte_level", "llama"])
@pytest.mark.parametrize("kind", sorted(KINDS))
def test_the_front_ends_table_of_an_adapters_tokens_decodes_as_its_tokenizer_does(
    saved, tmp_path, kind, base
):
    theirs = AutoTokenizer.from_pretrained(saved[kind])
    theirs.add_tokens(NEW_TOKENS)
    theirs.save_pretrained(tmp_path)
    cache = TextConfigCache(saved[base], threads=1)
    table = asyncio.run(cache.of(AdapterRef("revision", str(tmp_path)))).tokenizer
    real, rng = read_adapter(tmp_path, saved[base]), random.Random(0)
    for _ in range(50):
        ids = [rng.randrange(len(theirs) + 2) for _ in range(8)]
        assert streamed(table.pieces, ids, []) == streamed(real.pieces, ids, [])
        assert streamed(table.without_special(), ids, [9]) == streamed(real.without_special(), ids, [9])


@pytest.mark.parametrize("pattern", [{"Regex": "(a+)+b"}, {"String": "a"}])
def test_an_adapters_decoder_that_could_be_costly_on_the_event_loop_is_refused(saved, tmp_path, pattern):
    AutoTokenizer.from_pretrained(saved["byte_level"]).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer.json", decoder={"type": "Replace", "pattern": pattern, "content": "aa"})
    with pytest.raises(AdapterError, match="may only replace fixed text"):
        asyncio.run(TextConfigCache(saved["byte_level"], threads=1).of(AdapterRef("", str(tmp_path))))
