"""Reads tokenizers from folders: the base model's, and those that trainers save beside adapters.

Reading one whole holds the interpreter lock, and so stops every stream, for up to a second. But an adapter's
nearly always has the base model's vocabulary, with at most some tokens added. Such a one shares that
vocabulary in memory, and takes only added tokens, their names and templates from its own files.
"""

import codecs
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from blake3 import blake3
from transformers import AutoTokenizer

from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.common import logs

logs.adopt("transformers")

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")

_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Template(msgspec.Struct):
    name: str
    template: str


class Tokenizers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.base = _load_whole(folder)
        # As it was published, and as a trainer would save it again.
        forms = [self.base.hf.backend_tokenizer.to_str(pretty=True).encode()]
        forms += [file.read_bytes() for file in _existing(folder, ("tokenizer.json",))]
        self._cores = [_core(_members(form)) for form in forms]

    def load(self, folder: Path) -> Tokenizer:
        """From an adapter's files, with the base model's in place of those that it lacks."""
        vocabulary, settings = (
            {file.name: file for file in _existing(folder, names) or _existing(self._folder, names)}
            for names in (_VOCABULARY_FILES, _SETTINGS_FILES)
        )
        if file := vocabulary.get("tokenizer.json"):
            parts = _read(file, dict[str, msgspec.Raw])
            if _core(parts) in self._cores and (shared := self._share(parts["added_tokens"], settings)):
                return shared
        with tempfile.TemporaryDirectory() as name:
            for file in (self._folder / "config.json", *vocabulary.values(), *settings.values()):
                (Path(name) / file.name).symlink_to(file.resolve())
            return _load_whole(Path(name))

    def _share(self, added_tokens: msgspec.Raw, files: dict[str, Path]) -> Tokenizer | None:
        """None if the files disagree on the added tokens, which is for transformers to sort out."""
        base = self.base.hf.backend_tokenizer
        backend = tokenizers.Tokenizer(base.model)
        for stage in _STAGES:
            setattr(backend, stage, getattr(base, stage))
        added = {token.pop("id"): token for token in msgspec.json.decode(added_tokens)}
        backend.add_tokens([tokenizers.AddedToken(**added[id]) for id in sorted(added)])

        config, names, more = (_read(files[name]) if name in files else {} for name in _SETTINGS_FILES)
        ids = {text: int(id) for text, id in more.items()}
        for id, token in (config.get("added_tokens_decoder", {}) | added).items():
            ids[token["content"]] = int(id)
        named = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in (names | config).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        misplaced = any(backend.token_to_id(text) != id for text, id in ids.items())
        if misplaced or None in map(backend.token_to_id, named.values()):
            return None
        templates = _templates(config.get("chat_template"))
        return Tokenizer(self.base.hf, backend, self.base.named | named, templates)


def digest(folder: Path) -> str:
    """Of a folder's tokenizer. Empty if it has none."""
    files = _existing(folder, _VOCABULARY_FILES + _SETTINGS_FILES)
    return " ".join(f"{file.name}:{blake3(file.read_bytes()).hexdigest()}" for file in files)


def _read(file: Path, kind: type[dict[str, Any]] = dict) -> dict[str, Any]:
    try:
        data = file.read_bytes().removeprefix(codecs.BOM_UTF8)
        fields: dict[str, Any] = msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(f"{file.name}: {error}") from None
    return fields


def _load_whole(folder: Path) -> Tokenizer:
    hf: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    return Tokenizer(hf, hf.backend_tokenizer, hf.special_tokens_map, _templates(hf.chat_template))


def _core(parts: dict[str, msgspec.Raw]) -> list[object]:
    """Without merges, which releases of the tokenizers library write in different ways."""
    vocabulary = blake3(bytes(_members(parts["model"])["vocab"])).digest()
    return [vocabulary, *(msgspec.json.decode(parts.get(stage, b"null")) for stage in _STAGES)]


def _templates(found: str | list[object] | dict[str, str] | None) -> dict[str, str]:
    if isinstance(found, list):
        return {each.name: each.template for each in msgspec.convert(found, list[_Template])}
    return {"default": found} if isinstance(found, str) else dict(found or {})


def _existing(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists()]
