"""--hf-overrides, --override-generation-config and --tokenizer, as a folder that stands in for the model's.

It links to the model's files, and holds the changed ones. So the engine, its ranks, the front end and the
grammar workers all read the same model, and none of them knows of these flags.
"""

import argparse
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lorakeet.common import sources
from lorakeet.common.errors import LorakeetError
from lorakeet.storage.listing import EXTRA_FILES, TOKENIZER_FILES
from lorakeet.storage.paths import StoragePaths

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_TOKENIZER_NAMES = {name.partition("/")[0] for name in (*TOKENIZER_FILES, *EXTRA_FILES)} - {
    _GENERATION_CONFIG
}


@dataclass(frozen=True, kw_only=True)
class Overrides:
    config: dict[str, Any]
    generation_config: dict[str, Any]
    keeps_sampling_defaults: bool
    """Whether the model's own stay beside `generation_config`."""
    tokenizer: Path | None

    @cached_property
    def _folder(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="lorakeet-model-")

    def apply(self, model: Path) -> Path:
        """The folder to serve, which lasts as long as this object. Call again after fetching weights."""
        if not (self.config or self.generation_config or self.tokenizer):
            return model
        overlay = Path(self._folder.name)
        files = {file.name: file for file in model.iterdir()}
        if self.tokenizer:
            files = {name: file for name, file in files.items() if name not in _TOKENIZER_NAMES}
            files |= {file.name: file for file in self.tokenizer.iterdir() if file.name in _TOKENIZER_NAMES}
        changed = {}
        if self.config:
            changed[_CONFIG] = _override_config(_read(model / _CONFIG), self.config)
        if self.generation_config:
            own = _read(model / _GENERATION_CONFIG)
            if not self.keeps_sampling_defaults:
                own = {"eos_token_id": own.get("eos_token_id")}
            changed[_GENERATION_CONFIG] = own | self.generation_config
        for name, file in files.items():
            if name not in changed and not (overlay / name).is_symlink():
                (overlay / name).symlink_to(file.absolute())
        for name, fields in changed.items():
            (overlay / name).write_text(json.dumps(fields))
        return overlay


async def read_overrides(args: argparse.Namespace, storage_paths: StoragePaths) -> Overrides:
    from lorakeet.storage.model import open_model

    tokenizer = None
    if args.tokenizer and args.tokenizer != args.model:
        source = sources.parse_argument(args.tokenizer)
        # A local folder needs no config.json. A remote source is a model, whose weights are not fetched.
        if isinstance(source, sources.Folder):
            tokenizer = source.path
        else:
            tokenizer = (await open_model(args.tokenizer, storage_paths)).folder
        if not any((tokenizer / name).exists() for name in _TOKENIZER_NAMES):
            raise LorakeetError(f"--tokenizer: there is no tokenizer in {args.tokenizer}")
    return Overrides(
        config=args.hf_overrides or {},
        generation_config=args.override_generation_config or {},
        keeps_sampling_defaults=args.generation_config == "auto",
        tokenizer=tokenizer,
    )


def _override_config(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A nested config, such as `text_config`, is merged. Any other value is replaced."""
    fields = dict(fields)
    text_config = fields.get("text_config") or {}
    for name, value in overrides.items():
        if name.endswith("_config") and isinstance(value, dict) and isinstance(fields.get(name), dict):
            fields[name] = _override_config(fields[name], value)
        elif name not in fields and (name in text_config or (text_config and name.startswith("rope_"))):
            raise LorakeetError(
                f'--hf-overrides: this model has {name} in text_config. Write {{"text_config": {{...}}}}'
            )
        elif name in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            # transformers reads both names, and the newer one also holds rope_theta.
            old = fields.pop("rope_parameters", None) or {}
            fields.pop("rope_scaling", None)
            fields[name] = {
                key: old[key] for key in ("rope_theta", "partial_rotary_factor") if key in old
            } | value
        else:
            fields[name] = value
    return fields


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise LorakeetError(f"the model's {file.name} cannot be read: {error}") from None
