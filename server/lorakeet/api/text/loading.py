"""Has transformers read the tokenizer in a folder. Inputs and results can be pickled.

Building a vocabulary takes up to a second and tens of megabytes, and an adapter's is nearly always the base
model's. In that case transformers is given the adapter's files with the vocabulary and merges left out. It
still interprets every setting, and `Tokenizer` then puts the base model's vocabulary in the empty place.
"""

import contextlib
import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import sentencepiece
import tokenizers
from blake3 import blake3
from transformers import AutoTokenizer
from transformers.tokenization_utils_base import get_fast_tokenizer_file

from lorakeet.api.text.files import parse_json, read_existing
from lorakeet.api.text.tokenizer import Tokenizer, TokenizerSpec
from lorakeet.common import logs

logs.adopt("transformers")

# transformers deep-copies every added token into `init_kwargs`, which only `save_pretrained` reads. With
# Gemma 3's 6,400 that is half of the time that reading an adapter's tokenizer takes.
setattr(tokenizers.AddedToken, "__deepcopy__", lambda token, _memo: token)  # noqa: B010

_TOKENIZER = "tokenizer.json"
_SENTENCEPIECE = "tokenizer.model"
_CONFIG = "tokenizer_config.json"
_MODEL_CONFIG = "config.json"
_VOCABULARY_FILES = (
    _TOKENIZER,
    _SENTENCEPIECE,
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_TOKENIZER_FILES = (*_VOCABULARY_FILES, _CONFIG, "special_tokens_map.json", "added_tokens.json")

_BPE_OPTIONS = (
    "dropout",
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "byte_fallback",
    "ignore_merges",
)
_CLEAN_UP_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_SAMPLE = " It 's 12 o'clock , naïve .\n\tOK?"

_RawObject = dict[str, msgspec.Raw]
_Settings = dict[str, Any]


class _TokenizerFile(TypedDict, total=False):
    """The members are listed so that the model's can be found in the same pass over the file."""

    version: msgspec.Raw
    truncation: msgspec.Raw
    padding: msgspec.Raw
    added_tokens: msgspec.Raw
    normalizer: msgspec.Raw
    pre_tokenizer: msgspec.Raw
    post_processor: msgspec.Raw
    decoder: msgspec.Raw
    model: _RawObject


@dataclass(frozen=True)
class BaseSummary:
    """What `read_adapter` needs to know of the base model's tokenizer."""

    folder: Path
    file_digests: dict[str, str]
    vocabulary_digests: frozenset[str]
    """Of the vocabulary and merges, as published and as the installed transformers would save them."""
    bpe_options: list[object] | None
    special_tokens: dict[str, str]
    without_vocabulary: bytes
    """Its tokenizer.json, with an empty vocabulary."""


def read_base(folder: Path) -> tuple[TokenizerSpec, BaseSummary]:
    files = read_existing(folder, _TOKENIZER_FILES)
    spec = _read_whole(files | read_existing(folder, (_MODEL_CONFIG,)))
    saved = {_TOKENIZER: spec.backend.to_str(pretty=True).encode()}
    saved_digest, without_vocabulary = _split_vocabulary(saved)
    return spec, BaseSummary(
        folder=folder,
        file_digests=_digests(files),
        vocabulary_digests=frozenset({saved_digest, _split_vocabulary(saved | files)[0]}),
        bpe_options=_bpe_options(spec.backend),
        special_tokens=spec.special_tokens,
        without_vocabulary=without_vocabulary,
    )


def tokenizer_digest(folder: Path, base: BaseSummary) -> str:
    """Identifies an adapter's tokenizer. Empty if it has none, or only copies of the base model's files."""
    digests = _digests(read_existing(folder, _TOKENIZER_FILES))
    # The same settings can give another tokenizer when one of the files beside them is missing.
    if digests == base.file_digests or (
        _CONFIG not in digests and digests.items() <= base.file_digests.items()
    ):
        return ""
    return blake3(msgspec.json.encode(digests)).hexdigest()


def read_adapter(folder: Path, base: BaseSummary) -> TokenizerSpec:
    """A folder that holds a tokenizer is read alone, as transformers would. The base completes any other."""
    files = read_existing(folder, _TOKENIZER_FILES)
    settings = parse_json(files, _CONFIG, _Settings)
    if files.keys().isdisjoint(_VOCABULARY_FILES):
        return _read_settings_alone(files, base)
    # vocab.json and the like do not say which class reads them. `auto_map` names code that we never run.
    if "auto_map" in settings or files.keys().isdisjoint((_TOKENIZER, _SENTENCEPIECE)):
        files = read_existing(base.folder, (_MODEL_CONFIG, _CONFIG)) | files
    spec = None
    if _TOKENIZER in files:
        digest, without_vocabulary = _split_vocabulary(files)
        if digest in base.vocabulary_digests:
            spec = _read_without_vocabulary(files | {_TOKENIZER: without_vocabulary}, base)
    spec = spec or _read_whole(files)
    return (
        spec if _CONFIG in files else replace(spec, special_tokens=base.special_tokens | spec.special_tokens)
    )


def _read_settings_alone(files: dict[str, bytes], base: BaseSummary) -> TokenizerSpec:
    """Applies an adapter's settings on top of the base model's."""
    inherited = read_existing(base.folder, (_MODEL_CONFIG, _CONFIG))
    settings = parse_json(inherited, _CONFIG, _Settings)
    # tokenizer.json has these too, and this key would make transformers ignore the adapter's other files.
    settings.pop("added_tokens_decoder", None)
    settings |= base.special_tokens | parse_json(files, _CONFIG, _Settings)
    files = inherited | files | {_CONFIG: json.dumps(settings).encode()}
    if spec := _read_without_vocabulary(files | {_TOKENIZER: base.without_vocabulary}, base):
        return spec
    return _read_whole(files | {_TOKENIZER: read_base(base.folder)[0].backend.to_str().encode()})


def _read_without_vocabulary(files: dict[str, bytes], base: BaseSummary) -> TokenizerSpec | None:
    """None if the result depends on the vocabulary. That includes errors, which reading it whole reports."""
    # transformers applies this setting only to large vocabularies.
    if base.bpe_options is None or parse_json(files, _CONFIG, _Settings).get("fix_mistral_regex"):
        return None
    with contextlib.suppress(Exception):
        spec = _describe(_from_pretrained(files))
        # A class that adds BOS by itself has looked up its id in the empty vocabulary.
        as_saved = msgspec.json.encode(parse_json(files, _TOKENIZER, _RawObject) | {"added_tokens": []})
        saved = tokenizers.Tokenizer.from_buffer(as_saved)
        saved.no_padding()
        saved.no_truncation()
        if (
            _bpe_options(spec.backend) == base.bpe_options
            and spec.backend.encode("").ids == saved.encode("").ids
        ):
            return replace(spec, shares_vocabulary=True)
    return None


def _read_whole(files: dict[str, bytes]) -> TokenizerSpec:
    hf = _from_pretrained(files)
    spec = _describe(hf)
    # We run the backend directly, so a class that does more in Python would give other results.
    ours, ids = Tokenizer(spec), hf.encode(_SAMPLE, verbose=False)
    if ours.encode(_SAMPLE, add_special_tokens=True) != ids or ours.decode(ids) != hf.decode(ids):
        raise _unsupported_class(hf)
    return spec


def _from_pretrained(files: dict[str, bytes]) -> Any:
    _check(files)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _check(files: dict[str, bytes]) -> None:
    """transformers' own errors name neither the file nor the setting."""
    for name in files:
        if name.endswith(".json") and name != _MODEL_CONFIG:
            parse_json(files, name, _RawObject if name in _VOCABULARY_FILES else _Settings)
    settings = parse_json(files, _CONFIG, _Settings)
    if settings.get("sanitize_control_tokens"):
        raise _unsupported_setting("sanitize_control_tokens", "special tokens in messages are not escaped")
    if get_fast_tokenizer_file(settings.get("fast_tokenizer_files") or []) != _TOKENIZER:
        raise _unsupported_setting("fast_tokenizer_files", f"only {_TOKENIZER} is read")
    if settings.get("gguf_file") and _TOKENIZER not in files:
        raise _unsupported_setting("gguf_file", "GGUF files are not read")
    if _SENTENCEPIECE in files and _TOKENIZER not in files:
        try:
            sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(files[_SENTENCEPIECE])
        except RuntimeError:
            message = f"{_SENTENCEPIECE} is not a SentencePiece model, and there is no {_TOKENIZER}"
            raise ValueError(f"{message}. Save the tokenizer with transformers' save_pretrained") from None


def _describe(hf: Any) -> TokenizerSpec:
    if not hasattr(hf, "backend_tokenizer"):
        raise _unsupported_class(hf)
    backend = hf.backend_tokenizer
    # Trainers save the truncation and padding that they trained with. transformers applies neither unasked.
    backend.no_truncation()
    backend.no_padding()
    may_clean_up = not isinstance(backend.model, tokenizers.models.BPE) or getattr(hf, _CLEAN_UP_BPE, True)
    return TokenizerSpec(
        backend=backend,
        special_tokens=hf.special_tokens_map,
        skipped_tokens=_mend_special_tokens(backend),
        split_special_tokens=bool(hf.split_special_tokens),
        clean_up_spaces=bool(hf.clean_up_tokenization_spaces and may_clean_up),
        fill_token=hf.fill_token if hasattr(hf, "set_infilling_processor") else None,
    )


def _mend_special_tokens(backend: tokenizers.Tokenizer) -> frozenset[str]:
    """Returns the tokens that the backend treats as special, and gives each of them the flag `special`.

    Where a folder's files disagree, a token stays special but loses the flag, which is all that is pickled.
    """
    added = backend.get_added_tokens_decoder()
    # Twice each, since a decoder may strip a single space to nothing.
    texts = backend.decode_batch([[id, id] for id in added], skip_special_tokens=True)
    skipped = {id: token for (id, token), text in zip(added.items(), texts, strict=True) if not text}
    for id, token in skipped.items():
        if not token.special and backend.decode([id, id], skip_special_tokens=False):
            token.special = True
            backend.add_tokens([token])
    return frozenset(token.content for token in skipped.values())


def _unsupported_setting(name: str, reason: str) -> ValueError:
    return ValueError(f"{_CONFIG}: {name} is not supported: {reason}. Remove it")


def _unsupported_class(hf: Any) -> ValueError:
    return ValueError(
        f"tokenizer_class {type(hf).__name__} is not supported: it processes text in Python, "
        "outside the tokenizers library"
    )


def _split_vocabulary(files: dict[str, bytes]) -> tuple[str, bytes]:
    """Returns the digest of tokenizer.json's vocabulary and merges, and the file with both emptied."""
    parts = parse_json(files, _TOKENIZER, _TokenizerFile)
    model = parts.get("model", {})
    digest = blake3()
    for key in ("vocab", "merges"):
        digest.update(memoryview(model.get(key, b"")))
    return digest.hexdigest(), msgspec.json.encode({**parts, "model": {**model, "vocab": {}, "merges": []}})


def _bpe_options(backend: tokenizers.Tokenizer) -> list[object] | None:
    model = backend.model
    is_bpe = isinstance(model, tokenizers.models.BPE)
    return [getattr(model, option) or None for option in _BPE_OPTIONS] if is_bpe else None


def _digests(files: dict[str, bytes]) -> dict[str, str]:
    return {name: blake3(data).hexdigest() for name, data in files.items()}
