"""The front end's stand-in for an adapter's tokenizer: it can decode, but cannot encode.

Encoding runs the author's normalizer and regexes, which can take any time, and so does building the
tokenizer. Both stay in the workers. The event loop gets the tokens' spellings and a checked decoder.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tokenizers

from lorakeet.api import limits

_MAX_DECODER_BYTES = 2048


class AddedToken(NamedTuple):
    content: str


@dataclass
class TokenTable:
    """Has the methods of `tokenizers.Tokenizer` that detokenizing calls. It can be pickled."""

    spellings: dict[int, str]
    """Of all tokens, or only of the added ones if the vocabulary is the base model's."""
    added_tokens: dict[int, AddedToken]
    decoder: Any
    base_model: Any = field(default=None, repr=False)
    """The base model's vocabulary, if it is shared. The front end sets this."""

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, base: tokenizers.Tokenizer, shared: bool) -> "TokenTable":
        """Raises ValueError for a tokenizer that could make decoding one token costly."""
        added = {id: AddedToken(t.content) for id, t in backend.get_added_tokens_decoder().items()}
        ids = [*added] if shared else [*backend.get_vocab(with_added_tokens=False).values(), *added]
        spellings = {id: backend.id_to_token(id) or "" for id in ids}
        if max(map(len, spellings.values()), default=0) > limits.TOKEN_CHARACTERS:
            raise ValueError(f"a token is longer than the limit of {limits.TOKEN_CHARACTERS:,} characters")
        if (state := _state(backend.decoder)) != _state(base.decoder):
            if len(state) > _MAX_DECODER_BYTES:
                raise ValueError(f"the decoder is larger than the limit of {_MAX_DECODER_BYTES:,} bytes")
            _check_decoder(json.loads(state))
        return cls(spellings, added, backend.decoder)

    def id_to_token(self, id: int) -> str | None:
        token = self.spellings.get(id)
        return self.base_model.id_to_token(id) if token is None and self.base_model is not None else token

    def get_added_tokens_decoder(self) -> dict[int, AddedToken]:
        return self.added_tokens

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        assert not skip_special_tokens
        tokens = [token for token in map(self.id_to_token, ids) if token is not None]
        return str(self.decoder.decode(tokens)) if self.decoder else " ".join(tokens)


def _state(decoder: Any) -> bytes:
    return bytes(decoder.__getstate__()) if decoder else b"null"


def _check_decoder(step: dict[str, Any] | None) -> None:
    """The time that a decoder takes, and its output, must grow no faster than its input."""
    for each in (step or {}).get("decoders", ()):
        _check_decoder(each)
    if not step:
        return
    if step["type"] == "Replace" and not 0 < len(step["pattern"].get("String", "")) >= len(step["content"]):
        raise ValueError("an adapter's own decoder may only replace fixed text, with text that is no longer")
    if "" in (step.get("suffix"), step.get("word_delimiter_token")):
        raise ValueError("an adapter's own decoder may not have an empty suffix or word delimiter")
