"""Incremental detokenization. The pieces, joined, are what transformers decodes from all the tokens at once.

The decoders of published language models map each token to fixed bytes, so a table lookup is enough, at a
tenth of the cost of calling the tokenizer. Any other decoder is called on a sliding window of tokens.
"""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import tokenizers
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd"
_WINDOW = 16
"""The most tokens that the sliding window keeps while they add no certain text."""

# SentencePiece's decoders, as the names of their steps. StripFirst removes at most one leading character.
_SENTENCEPIECE_STEPS = re.compile(r"(Replace |Metaspace )?(ByteFallback )?(Fuse (StripFirst )?)?")
# What `clean_up_spaces` replaces (" .", " n't", " 've" and so on) has only these before its last character,
# so text that ends in any other character is final.
_CLEAN_UP_PREFIX_CHARACTERS = " 'nvr"


def clean_up_spaces(text: str) -> str:
    """transformers' `clean_up_tokenization_spaces`. Its method uses no state of the tokenizer."""
    return PreTrainedTokenizerBase.clean_up_tokenization(None, text)  # type: ignore[arg-type]


class Detokenizer(Protocol):
    pending: str
    """Text that is held back because later tokens may change it, as it reads if none does."""

    def add(self, token: int) -> str:
        """Returns the text that has become final."""

    def flush(self) -> str:
        """Returns the rest, at the end of the sequence."""


class TokenBytes(dict[int, bytes]):
    """The bytes that each token id adds in the middle of a text, computed on first use."""

    def __init__(self, backend: tokenizers.Tokenizer, hidden: frozenset[int], clean_up: bool) -> None:
        """The ids in `hidden` are skipped."""
        super().__init__()
        self.backend = backend
        self.fallback_bytes: set[int] = set()
        """Those of the ids looked up so far that are SentencePiece's byte tokens, such as <0x0A>."""
        self.skipped = set(hidden)
        """The hidden ids, and those looked up so far that the tokenizer does not have."""
        self._clean_up = clean_up
        steps = "".join(f"{step} " for step in _decoder_steps(backend))
        self._byte_level = steps == "ByteLevel "
        self._byte_fallback = "ByteFallback" in steps
        self._sentencepiece = bool(steps and _SENTENCEPIECE_STEPS.fullmatch(steps))

    def __missing__(self, id: int) -> bytes:
        token: str | None = self.backend.id_to_token(id)
        # A model's embedding table is often padded past its tokenizer's last id.
        if token is None or id in self.skipped:
            self.skipped.add(id)
            piece = b""
        elif self._byte_level:
            # An added token that has a character outside the byte alphabet stands for its own text.
            piece = (
                bytes(map(_BYTE_OF.__getitem__, token)) if set(token) <= _BYTE_OF.keys() else token.encode()
            )
        elif self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            self.fallback_bytes.add(id)
            piece = bytes.fromhex(byte[1])
        else:
            # Decoders treat the first token of a text differently, so take what a second one adds.
            once, twice = (self.backend.decode([id] * count, skip_special_tokens=False) for count in (1, 2))
            piece = twice[len(once) :].encode()
        self[id] = piece
        return piece

    def context(self, prompt: Sequence[int]) -> int | None:
        """The prompt's last token that is not skipped, passing over parts of characters where possible."""
        partial = None
        for token in reversed(prompt):
            piece = self[token]
            if token in self.skipped:
                continue
            if _REPLACEMENT not in piece.decode(errors="replace"):
                return token
            partial = token
        return partial

    def detokenizer(self, context: int | None) -> Detokenizer:
        """For the tokens after `context`. With None they start the text, and may lose a leading space."""
        detokenizer: Detokenizer
        if self._byte_level:
            detokenizer = _ByteLevelDetokenizer(self)
        elif self._sentencepiece and context is not None:
            detokenizer = _SentencePieceDetokenizer(self)
        else:
            detokenizer = _WindowDetokenizer(self, context)
        return _CleanUpDetokenizer(detokenizer) if self._clean_up else detokenizer


def _decoder_steps(backend: tokenizers.Tokenizer) -> Iterator[str]:
    steps: list[Any] = [json.loads(backend.decoder.__getstate__())] if backend.decoder else []
    while steps:
        step = steps.pop(0)
        if step["type"] == "Sequence":
            steps = step["decoders"] + steps
        elif step["type"] == "Strip" and step["start"] <= 1 and not step["stop"]:
            yield "StripFirst"
        else:
            yield step["type"]


class _ByteLevelDetokenizer:
    pending = ""

    def __init__(self, pieces: TokenBytes) -> None:
        self._pieces = pieces
        self._incomplete = b""

    def add(self, token: int) -> str:
        data = self._incomplete + self._pieces[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._incomplete = data[used:]
        return text

    def flush(self) -> str:
        return self._incomplete.decode(errors="replace")


class _ByteRun:
    """Consecutive byte tokens. If any part is not UTF-8, the tokenizer decodes every byte as U+FFFD."""

    def __init__(self) -> None:
        self._length = 0
        self._text: str | None = ""
        self._incomplete = b""

    def add(self, byte: bytes) -> str:
        """Returns the run's text so far, without a last character that is still incomplete."""
        self._length += 1
        if self._text is not None:
            data = self._incomplete + byte
            try:
                text, used = codecs.utf_8_decode(data, "strict", False)
                self._text, self._incomplete = self._text + text, data[used:]
                return self._text
            except UnicodeDecodeError:
                self._text = None
        return self.final_text()

    def final_text(self) -> str:
        return _REPLACEMENT * self._length if self._text is None or self._incomplete else self._text


class _SentencePieceDetokenizer:
    def __init__(self, pieces: TokenBytes) -> None:
        self.pending = ""
        self._pieces = pieces
        self._run: _ByteRun | None = None

    def add(self, token: int) -> str:
        pieces = self._pieces
        piece = pieces[token]
        if token in pieces.fallback_bytes:
            self._run = self._run or _ByteRun()
            self.pending = self._run.add(piece)
            return ""
        if self._run and token not in pieces.skipped:
            return self.flush() + piece.decode()
        return piece.decode()

    def flush(self) -> str:
        text = self._run.final_text() if self._run else ""
        self.pending, self._run = "", None
        return text


class _WindowDetokenizer:
    """Decodes the new tokens behind those whose text was returned last, and returns what they add."""

    def __init__(self, pieces: TokenBytes, context: int | None) -> None:
        self.pending = ""
        self._pieces = pieces
        self._previous = [] if context is None else [context]
        self._new: list[int] = []
        self._run = _ByteRun()

    def add(self, token: int) -> str:
        pieces = self._pieces
        piece = pieces[token]
        if token in pieces.skipped:
            return ""
        self._new.append(token)
        if token in pieces.fallback_bytes:
            self.pending = self._run.add(piece)
            return ""
        self.pending, self._run = "", _ByteRun()
        text = self._new_text()
        if text.endswith(_REPLACEMENT) and len(self._new) < _WINDOW:  # perhaps the start of a character
            return ""
        # Tokens that add no text stay in the window: a decoder that strips the start must not strip again.
        self._previous = self._new if text else self._previous[-_WINDOW:] + self._new
        self._new = []
        return text

    def flush(self) -> str:
        return self._new_text()

    def _new_text(self) -> str:
        decode = self._pieces.backend.decode
        known = decode(self._previous, skip_special_tokens=False) if self._previous else ""
        text: str = decode(self._previous + self._new, skip_special_tokens=False) if self._new else known
        return text[len(known) :]


class _CleanUpDetokenizer:
    def __init__(self, inner: Detokenizer) -> None:
        self.pending = ""
        self._inner = inner
        self._held = ""

    def add(self, token: int) -> str:
        text = self._held + self._inner.add(token)
        cut = len(text.rstrip(_CLEAN_UP_PREFIX_CHARACTERS))
        self._held = text[cut:]
        self.pending = clean_up_spaces(self._held + self._inner.pending)
        return clean_up_spaces(text[:cut])

    def flush(self) -> str:
        return clean_up_spaces(self._held + self._inner.flush())
