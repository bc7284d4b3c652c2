"""A model's tokenizer, as the front end needs it: thread-safe, and with the bytes of each token."""

import re
from collections.abc import Collection
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {ord(character): byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes(dict[int, bytes]):
    """The bytes of each token, worked out when first asked for.

    Joining bytes costs a tenth of what decoding a window of tokens does, and cannot depend on where a
    stream was cut. The tokenizers of the families that we serve are byte-level or SentencePiece's.
    """

    def __init__(self, backend: Any, hidden: Collection[int]) -> None:
        added = backend.get_added_tokens_decoder()
        super().__init__({id: b"" if id in hidden else token.content.encode() for id, token in added.items()})
        self._backend = backend
        self._byte_level = "ByteLevel" in repr(backend.decoder)

    def __missing__(self, id: int) -> bytes:
        # A model's table is often padded past its tokenizer's last token.
        token: str = self._backend.id_to_token(id) or ""
        if self._byte_level:
            piece = token.translate(_BYTE_OF).encode("latin-1", "replace")
        elif byte := _BYTE_TOKEN.fullmatch(token):
            piece = bytes.fromhex(byte[1])
        else:
            piece = token.replace("▁", " ").encode()
        self[id] = piece
        return piece


class Tokenizer:
    def __init__(self, hf: Any, backend: Any, named: dict[str, str], templates: dict[str, str]) -> None:
        self.hf = hf
        """Only to render templates with: it may be another tokenizer's."""
        self.named = named
        """The tokens that templates know by name, such as `eos_token`."""
        self.templates = templates
        self._backend = backend
        # Trainers save the truncation and padding that they trained with.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        self.pieces = TokenBytes(self._backend, ())
        self._without_special: dict[str, TokenBytes] = {}

    def without_special(self, keep: str = "") -> TokenBytes:
        """The pieces, with every special token but `keep` as no bytes at all."""
        if keep not in self._without_special:
            hidden = {id for id, text in self._special.items() if text != keep}
            self._without_special[keep] = TokenBytes(self._backend, hidden)
        return self._without_special[keep]

    def token_id(self, text: str) -> int | None:
        """If the text is one token."""
        id: int | None = self._backend.token_to_id(text)
        return id

    def spellings(self, tokens: list[int]) -> list[str]:
        """As the vocabulary has them."""
        return [self._backend.id_to_token(token) for token in tokens]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch forms let go of the interpreter lock.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where in the text each of its tokens starts."""
        encoding = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return [start for start, _ in encoding.offsets]

    def decode(self, tokens: list[int]) -> str:
        text: str = self._backend.decode_batch([tokens], skip_special_tokens=False)[0]
        return text
