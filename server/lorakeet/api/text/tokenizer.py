"""A thread-safe tokenizer that gives the ids and the text of the transformers tokenizer it was read from."""

import functools
from dataclasses import dataclass

import tokenizers

from lorakeet.api.text.detokenizer import TokenBytes, clean_up_spaces

_PIPELINE_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


@dataclass(frozen=True)
class TokenizerSpec:
    """What transformers made of a folder. It can be pickled."""

    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str]
    """The tokens that chat templates know by name, such as `eos_token`."""
    skipped_tokens: frozenset[str]
    """The added tokens that `skip_special_tokens` leaves out."""
    split_special_tokens: bool
    clean_up_spaces: bool
    fill_token: str | None
    """Code Llama's marker for infilling, which its class handles in Python."""
    shares_vocabulary: bool = False
    """If true, `backend` has an empty vocabulary, and the base model's takes its place."""


class Tokenizer:
    def __init__(self, spec: TokenizerSpec, base: "Tokenizer | None" = None, digest: str = "") -> None:
        """`base` is needed if the spec shares its vocabulary."""
        self.spec = spec
        self.digest = digest
        """Identifies the tokenizer within this server. The base model's is empty."""
        self.pickled_spec: bytes | None = None
        """Set where `backend` is only a TokenTable: the spec from which a worker builds the real one."""
        self.backend: tokenizers.Tokenizer = spec.backend
        if spec.shares_vocabulary:
            assert base
            self.backend = _with_vocabulary(spec.backend, base.backend.model)
        self.backend.encode_special_tokens = spec.split_special_tokens
        self.pieces = TokenBytes(self.backend, hidden=frozenset(), clean_up=spec.clean_up_spaces)
        self._without_special: dict[frozenset[str], TokenBytes] = {}

    def without_special(self, keep: frozenset[str] = frozenset()) -> TokenBytes:
        """Like `pieces`, for `skip_special_tokens`: every special token but those in `keep` is empty."""
        if keep not in self._without_special:
            skipped = self.spec.skipped_tokens - keep
            added = self.backend.get_added_tokens_decoder()
            hidden = frozenset(id for id, token in added.items() if token.content in skipped)
            self._without_special[keep] = TokenBytes(self.backend, hidden, self.spec.clean_up_spaces)
        return self._without_special[keep]

    @functools.cached_property
    def size(self) -> int:
        """One more than the highest id."""
        added = self.backend.get_added_tokens_decoder()
        return int(max(self.backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1))

    @functools.cached_property
    def control_tokens(self) -> list[int]:
        """The ids, in order, of the added tokens that llguidance matches with no text."""
        added = self.backend.get_added_tokens_decoder().items()
        return sorted(id for id, t in added if t.special or (t.content[:1], t.content[-1:]) == ("<", ">"))

    def token_id(self, text: str) -> int | None:
        """None unless the vocabulary has the text as one token."""
        id: int | None = self.backend.token_to_id(text)
        return id

    def ids_to_tokens(self, ids: list[int]) -> list[str]:
        return [self.backend.id_to_token(id) or "" for id in ids]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch methods release the GIL. `encode` and `decode` do not.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """The index in the text at which each of its tokens starts."""
        encoding = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return [start for start, _ in encoding.offsets]

    def decode(self, ids: list[int]) -> str:
        text: str = self.backend.decode_batch([ids], skip_special_tokens=False)[0]
        return clean_up_spaces(text) if self.spec.clean_up_spaces else text

    def to_json(self) -> str:
        """As a tokenizer.json, with all that the folder's other files added or changed."""
        text: str = self.backend.to_str()
        return text


def _with_vocabulary(pipeline: tokenizers.Tokenizer, model: tokenizers.models.Model) -> tokenizers.Tokenizer:
    """The result shares `model` in memory. Added tokens get their ids from their order."""
    backend = tokenizers.Tokenizer(model)
    for stage in _PIPELINE_STAGES:
        setattr(backend, stage, getattr(pipeline, stage))
    backend.add_tokens([token for _, token in sorted(pipeline.get_added_tokens_decoder().items())])
    return backend
