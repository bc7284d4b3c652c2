"""Directory listings: which files of a source are fetched, and the digests that identify them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec
from blake3 import blake3

from lorakeet.common.errors import AdapterError, LorakeetError, ModelError
from lorakeet.common.sources import join
from lorakeet.storage.errors import SourceNotFoundError

MAX_TEXT_BYTES = 128 << 20
"""The size limit of each file other than the weights. The largest tokenizers are a quarter of this."""

# Pins made by release 0.1 cover exactly the files in these three lists, so they must not change.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
)
MODEL_TEXT_FILES = ("config.json", "model.safetensors.index.json", *TOKENIZER_FILES)

TEMPLATES_FOLDER = "additional_chat_templates"
_EXTRA_TEMPLATES = (
    "chat_template.json",
    *(f"{TEMPLATES_FOLDER}/{name}.jinja" for name in ("default", "tool_use")),
)
_EXTRA_VOCABULARIES = ("tekken.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model")
EXTRA_FILES = (*_EXTRA_TEMPLATES, *_EXTRA_VOCABULARIES)
"""Tokenizer files that release 0.1 did not fetch. A pin resolves whether or not it covers them."""

_MLX_WEIGHTS = ("adapters.safetensors", "adapters.npz")

_FULL_MODEL_WEIGHTS = re.compile(r"(model|pytorch_model|consolidated).*\.(safetensors|bin|pth)")
_PICKLED_WEIGHTS = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?")
_NAMES_SHOWN = 10


@dataclass(frozen=True)
class File:
    name: str
    size: int
    tag: str = ""
    """An ETag or a modification time, which changes when the file is written."""


@dataclass(frozen=True)
class Listing:
    """The files and the subfolder names of one folder. Only the files of TEMPLATES_FOLDER have a `/`."""

    files: dict[str, File]
    folders: list[str]

    @classmethod
    def of(cls, files: Iterable[File], folders: Iterable[str] = ()) -> "Listing":
        return cls({file.name: file for file in files}, list(folders))


class Locator(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to ask a source for the same bytes again. Pins store it, so fields may be added but not changed."""

    commit: str = ""
    versions: dict[str, str] = {}
    """The version id of each file, in a versioned bucket."""
    stamp: str = ""
    """A hash of the files' names, sizes and tags. If it is unchanged, the source has not been written to."""
    sizes: dict[str, int] = {}
    """The size of each file at `commit`."""
    manifest: str = ""
    """The digest of an OCI manifest."""
    fingerprint: str = ""
    """Of an adapter's listing when it was fetched: see `following.py`."""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "Locator":
        """An unreadable locator decodes as empty. That is safe, since fetched files are checked by digest."""
        try:
            locator = msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError:
            return cls()
        # These become parts of paths, and whoever may write a status can choose them.
        parts = [locator.commit, locator.stamp, locator.manifest, *locator.versions, *locator.sizes]
        return cls() if any(re.search(r"^/|\.\.|[%?#\\]", part) for part in parts) else locator


def stamp(files: Iterable[File]) -> str:
    return blake3(msgspec.json.encode(sorted((f.name, f.size, f.tag) for f in files))).hexdigest(10)


def revision(digests: Mapping[str, str]) -> str:
    """What `b3sum * | b3sum` prints in a folder whose files have these digests."""
    lines = "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items()))
    return f"blake3:{blake3(lines.encode()).hexdigest()}"


def has_adapter(listing: Listing) -> bool:
    return ADAPTER_CONFIG in listing.files and not listing.files.keys().isdisjoint(ADAPTER_WEIGHTS)


def adapter_files(listing: Listing, source: str) -> list[File]:
    """The adapter and its tokenizer, without the optimizer state or anything else that a trainer left."""
    if not has_adapter(listing):
        raise _no_adapter_error(listing, source)
    files = listing.files
    weights = next(files[name] for name in ADAPTER_WEIGHTS if name in files)
    texts = [files[name] for name in (ADAPTER_CONFIG, *TOKENIZER_FILES) if name in files]
    texts += extra_files(listing)
    if large := next((file for file in texts if file.size > MAX_TEXT_BYTES), None):
        raise AdapterError(f"{large.name} in {source} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    return [weights, *texts]


def extra_files(listing: Listing) -> list[File]:
    """Those of EXTRA_FILES that are needed. With a tokenizer.json, no other vocabulary is read."""
    names = _EXTRA_TEMPLATES if "tokenizer.json" in listing.files else EXTRA_FILES
    return [listing.files[name] for name in names if name in listing.files]


def without_extras(files: Iterable[File]) -> list[File]:
    return [file for file in files if file.name not in EXTRA_FILES]


def is_adapter_file(path: str) -> bool:
    """Whether `adapter_files` could choose the file at this path, were the source its folder."""
    return _has_name(path, (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *TOKENIZER_FILES, *EXTRA_FILES))


def is_model_text_file(path: str) -> bool:
    return _has_name(path, (*MODEL_TEXT_FILES, *EXTRA_FILES))


def is_model_file(path: str) -> bool:
    pickled = _PICKLED_WEIGHTS.fullmatch(path.rpartition("/")[2])
    return is_model_text_file(path) or path.endswith(".safetensors") or bool(pickled)


def _has_name(path: str, names: Iterable[str]) -> bool:
    return f"/{path}".endswith(tuple(f"/{name}" for name in names))


def is_checkpoint(folder: str) -> bool:
    return folder.startswith("checkpoint-")


def _no_adapter_error(listing: Listing, source: str) -> LorakeetError:
    files = listing.files
    weights = next((name for name in ADAPTER_WEIGHTS if name in files), None)
    if not weights and (mlx := next((name for name in _MLX_WEIGHTS if name in files), None)):
        return AdapterError(
            f"{source} has {mlx}, as MLX saves an adapter, and no {ADAPTER_WEIGHTS[0]}. Only PEFT's format "
            "is served, and renaming the file is not enough: transpose each lora_a and lora_b into "
            f"lora_A.weight and lora_B.weight, and write PEFT's config with lora_alpha = scale * rank"
        )
    # Some trainers leave adapter_config.json beside a merged model, or above their checkpoints.
    if not weights and any(map(_FULL_MODEL_WEIGHTS.fullmatch, files)):
        return AdapterError(
            f"{source} holds a whole model, not an adapter. Save the adapter without merging it, "
            "or serve this as a base model"
        )
    if checkpoints := list(filter(is_checkpoint, listing.folders)):
        return AdapterError(
            f"{source} holds no adapter of its own, only checkpoints: {summarize(checkpoints)}. Add one of "
            f"them to the source, or serve them all with --lora-modules 'NAME={join(source, 'checkpoint-*')}'"
        )
    if ADAPTER_CONFIG in files or weights:
        missing = ADAPTER_CONFIG if weights else " or ".join(ADAPTER_WEIGHTS)
        return SourceNotFoundError(
            f"{source} holds part of an adapter: {describe_missing(missing, listing)}. "
            "PEFT's save_pretrained writes both the config and the weights"
        )
    return SourceNotFoundError(
        f"there is no adapter in {source}: {describe_missing(ADAPTER_CONFIG, listing)}"
    )


def model_text_files(listing: Listing, source: str) -> list[File]:
    if ADAPTER_CONFIG in listing.files and not any(map(_FULL_MODEL_WEIGHTS.fullmatch, listing.files)):
        raise ModelError(
            f"{source} is an adapter. Serve the model that it was trained on, and add it to that"
        )
    if "config.json" in listing.files:
        return [listing.files[name] for name in MODEL_TEXT_FILES if name in listing.files]
    raise SourceNotFoundError(f"there is no model in {source}: {describe_missing('config.json', listing)}")


def model_weights(listing: Listing) -> list[File]:
    """One set of weight files. Many repositories have duplicates, such as `consolidated.safetensors`."""
    files = [file for _, file in sorted(listing.files.items())]
    if listing.files.keys().isdisjoint(("model.safetensors", "model.safetensors.index.json")):
        return [file for file in files if _PICKLED_WEIGHTS.fullmatch(file.name)]
    weights = [file for file in files if file.name.endswith(".safetensors")]
    return [file for file in weights if file.name.startswith("model")] or weights


def describe_missing(name: str, listing: Listing) -> str:
    names = [*listing.files, *(f"{folder}/" for folder in listing.folders)]
    return f"it has no {name}, only {summarize(names)}" if names else "nothing is there. Check its spelling"


def summarize(names: Iterable[str]) -> str:
    """Lists the last few names in natural sort order, since the latest checkpoint is the likeliest choice."""
    ordered = natural_order(names)
    more = len(ordered) - _NAMES_SHOWN
    return ", ".join(ordered[-_NAMES_SHOWN:]) + (f" and {more} more" if more > 0 else "")


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts numbers by value: checkpoint-500 comes before checkpoint-1000."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
