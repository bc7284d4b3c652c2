"""An adapter's tokenizer reads text as transformers does, whether or not it shares the base's vocabulary."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AddedToken, AutoTokenizer

from lorakeet.api.text import loading
from tests.api.script import REAL_MODEL

TEXT = "<|im_start|>Naïve 🦜 1234 <think> SELECT[PAD]<|done|>\n\n<|im_end|>"


@pytest.fixture(scope="module")
def base():
    return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt"]))


@pytest.fixture(scope="module")
def source(base):
    return loading.Tokenizers(base)


def with_added_tokens(base, folder):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([AddedToken("<think>", lstrip=True), "SELECT"])
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "eos_token": "<|done|>"})
    tokenizer("Trainers leave this set.", truncation=True, max_length=3)
    tokenizer.save_pretrained(folder)


def copied(base, folder, **change):
    for name in ("tokenizer.json", "special_tokens_map.json"):
        shutil.copyfile(base / name, folder / name)
    config = json.loads((base / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | change))


def with_another_end(base, folder):
    copied(base, folder, eos_token={"__type": "AddedToken", "content": "<|endoftext|>"})
    (folder / "special_tokens_map.json").unlink()


def with_a_token_in_its_config_alone(base, folder):
    copied(base, folder, added_tokens_decoder={"49152": {"content": "[PAD]", "special": True}})


def with_a_first_token(base, folder):
    AutoTokenizer.from_pretrained(base, add_bos_token=True).save_pretrained(folder)


def with_another_vocabulary(base, folder):
    copied(base, folder)
    parts = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = parts["model"]["vocab"]
    vocabulary["1"], vocabulary["2"] = vocabulary["2"], vocabulary["1"]
    (folder / "tokenizer.json").write_text(json.dumps(parts))


@pytest.mark.parametrize(
    ("save", "shared"),
    [
        (with_added_tokens, True),
        (with_another_end, True),
        (with_a_token_in_its_config_alone, False),
        (with_a_first_token, False),
        (with_another_vocabulary, False),
    ],
)
def test_an_adapters_tokenizer_agrees_with_transformers(base, source, tmp_path, save, shared):
    before = source.base.encode(TEXT, True), source.base.named.copy()
    save(base, tmp_path)
    ours, theirs = source.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    tokens = theirs.encode(TEXT)
    assert (ours.hf is source.base.hf) == shared
    assert (ours.encode(TEXT, True), ours.named) == (tokens, theirs.special_tokens_map) != before
    assert ours.decode(tokens) == theirs.decode(tokens)
    shown = b"".join(ours.without_special()[token] for token in tokens).decode()
    assert shown == theirs.decode(tokens, skip_special_tokens=True)
    assert (source.base.encode(TEXT, True), source.base.named) == before
