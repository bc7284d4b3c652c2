"""Adapts a tokenizer.json for llguidance, which must get exactly the bytes that a grammar asks for."""

from collections.abc import Iterator
from typing import Any

import msgspec

_Step = dict[str, Any]

_NONCHARACTER = "\uffff"
_SPACE_MARK = "▁"
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}
_SENTENCEPIECE_DECODER = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": _SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ],
}


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


def for_llguidance(tokenizer_json: str) -> str:
    """Raises ValueError for a decoder that gives tokens no fixed bytes, such as WordPiece's."""
    raw = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    parts: dict[str, Any] = {key: msgspec.json.decode(value) for key, value in raw.items() if key != "model"}
    # Where a grammar leaves one way to go on, llguidance encodes that text and allows only its first token.
    # So encoding must neither add nor change a character: no dummy prefix, no NFC, no stripped spaces.
    decoders = {step["type"] for step in _steps(parts.get("decoder"), "decoders")}
    if "ByteLevel" in decoders:
        parts["normalizer"] = None
    elif decoders & {"Metaspace", "Replace"}:
        parts["normalizer"], parts["decoder"] = _ESCAPE_SPACES, _SENTENCEPIECE_DECODER
    else:
        found = " and ".join(sorted(decoders)) or "none"
        raise ValueError(f"structured output needs a byte-level or SentencePiece decoder, not {found}")
    for step in _steps(parts.get("pre_tokenizer"), "pretokenizers"):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
        elif step["type"] == "Metaspace":
            step.pop("add_prefix_space", None)
            step["prepend_scheme"] = "never"
    vocabulary_size = len(msgspec.json.decode(raw["model"], type=_Model).vocab)
    parts["added_tokens"] = list(_added_tokens(parts.get("added_tokens", []), vocabulary_size))
    parts["truncation"] = parts["padding"] = None
    return msgspec.json.encode(raw | parts).decode()


def _added_tokens(tokens: list[_Step], vocabulary_size: int) -> Iterator[_Step]:
    for token in tokens:
        text = token["content"]
        # llguidance takes every added token in angle brackets for a special one, which no text can match.
        # So the encoder must not produce it. Gemma's HTML tags are also in the vocabulary, and stay text.
        if not token["special"] and text.startswith("<") and text.endswith(">"):
            if token["id"] < vocabulary_size:
                continue
            text = f"<{_NONCHARACTER}{text[1:]}"
        yield token | {"content": text, "lstrip": False, "rstrip": False}


def _steps(stage: _Step | None, key: str) -> Iterator[_Step]:
    if stage and stage["type"] == "Sequence":
        for step in stage[key]:
            yield from _steps(step, key)
    elif stage:
        yield stage
