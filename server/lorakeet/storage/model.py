"""Fetches the base model. The config comes first, so that an unsupported model is refused before its weights
are downloaded.
"""

import asyncio
import logging
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from blake3 import blake3
from filelock import AsyncFileLock
from msgspec.structs import replace
from tqdm import tqdm

from lorakeet.common.catalog import Credentials, Pin
from lorakeet.common.errors import LorakeetError, ModelError
from lorakeet.storage import hub_cache, listing
from lorakeet.storage.errors import DiskFullError, RevisionLostError, SourceUnavailableError
from lorakeet.storage.layers import Scratch
from lorakeet.storage.listing import File, Listing, Locator
from lorakeet.storage.origins.folder import FolderOrigin
from lorakeet.storage.origins.hub import HubOrigin
from lorakeet.storage.origins.opening import open_origin
from lorakeet.storage.origins.origin import Origin, run_blocking
from lorakeet.storage.paths import StoragePaths
from lorakeet.storage.pointers import reject_lfs_pointers
from lorakeet.storage.transfer import Transfer, gather_or_cancel, translate_write_errors

logger = logging.getLogger(__name__)

_MAX_CONCURRENT_FILES = 4
_transfer = Transfer(rate_limit_seconds=300.0)
"""Nothing can be served without the model, so it waits out a whole window of the hub's rate limit."""


class Model(ABC):
    folder: Path
    """Holds the config and the tokenizer, and after `fetch_weights` the weights."""

    def __init__(self, origin: Origin, found: Listing, pinned: Pin | None) -> None:
        self._origin, self._pinned = origin, pinned
        self._texts = listing.model_text_files(found, origin.label)
        self._weights = listing.model_weights(found)
        self._files = self._texts + self._weights
        # Fetched, but left out of the revision, so that every release computes the same pin for a model.
        self._extras = listing.extra_files(found)
        self.weight_bytes = sum(file.size for file in self._weights)

    @property
    def has_weights(self) -> bool:
        """Nothing is left to download."""
        return all((self.folder / file.name).exists() for file in self._weights)

    async def fetch_weights(self) -> None:
        if not self._weights:
            raise ModelError(
                f"{self._origin.label} has neither model.safetensors nor pytorch_model.bin, whole or in "
                "shards with an index. Save it with transformers' save_pretrained"
            )
        await self._fetch(self._weights)
        await run_blocking(
            lambda: reject_lfs_pointers(self.folder, self._files, self._origin.label, ModelError)
        )

    async def pin(self) -> Pin:
        """Returns the model's pin. Call it after `fetch_weights`.

        Raises RevisionLostError if the model was opened with a pin that its files no longer match.
        """
        # Sizes would stand in for a listing, which the extra files need.
        locator, pinned = replace(self._origin.locator(self._files), sizes={}), self._pinned
        if locator.versions:
            versions = self._origin.locator(self._files + self._extras).versions
            locator = replace(locator, versions=versions or locator.versions)
        if pinned and locator.stamp and locator.stamp == Locator.decode(pinned.locator).stamp:
            return pinned
        revision = await self._revision()
        if pinned and pinned.revision != revision:
            raise RevisionLostError(
                f"{self._origin.label} no longer holds the model that was pinned ({pinned.revision}). "
                "Put the files back, or give the annotation lorakeet.dev/refresh a new value "
                "to serve what it holds now"
            )
        return pinned or Pin(revision=revision, locator=locator.encode())

    @abstractmethod
    async def _fetch(self, files: Sequence[File]) -> None: ...

    @abstractmethod
    async def _revision(self) -> str: ...

    def _check_free_space(self, files: Sequence[File]) -> None:
        needed = sum(file.size for file in files if not (self.folder / file.name).exists())
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise DiskFullError(
                f"{self._origin.label} needs {needed:,} bytes, but {self.folder} has {free:,} free. "
                "Make room, or choose another --cache-dir (spec.model.cacheClaim)"
            )


class _FolderModel(Model):
    """A local folder or a claim, read in place."""

    def __init__(self, origin: FolderOrigin, found: Listing, pinned: Pin | None) -> None:
        super().__init__(origin, found, pinned)
        self.folder = origin.path

    @classmethod
    async def open(cls, origin: FolderOrigin, pinned: Pin | None) -> Self:
        model = cls(origin, await _transfer.list(origin), pinned)
        await run_blocking(lambda: origin.check_readable(model._files + model._extras))
        return model

    async def _fetch(self, files: Sequence[File]) -> None:
        pass

    async def _revision(self) -> str:
        return listing.revision({f.name: await _transfer.copy(self._origin, f, None) for f in self._files})


class _HubModel(Model):
    """Downloaded to the Hugging Face cache. The commit identifies the files, so they are not hashed."""

    def __init__(
        self, origin: HubOrigin, found: Listing, pinned: Pin | None, folder: Path, cache: Path | None
    ) -> None:
        super().__init__(origin, found, pinned)
        self.folder, self._hub, self._cache = folder, origin, cache

    async def _fetch(self, files: Sequence[File]) -> None:
        if missing := [file.name for file in files if not (self.folder / file.name).exists()]:
            self._check_free_space(files)
            logger.info("Downloading %s (%.2f GB)", self._origin.label, self.weight_bytes / 1e9)
            await _transfer.with_retries(lambda: hub_cache.snapshot(self._hub, missing, self._cache))

    async def _revision(self) -> str:
        return listing.revision({file.name: f"{self._hub.commit}:{file.size}" for file in self._files})


class _BucketModel(Model):
    """Copied from a bucket or a registry to `ROOT/STAMP/NAME`, with its digest in `NAME.blake3`.

    Servers may share ROOT.
    """

    def __init__(self, origin: Origin, found: Listing, pinned: Pin | None, folder: Path) -> None:
        super().__init__(origin, found, pinned)
        self.folder = folder
        self._pin_file: Path | None = None

    @classmethod
    async def open(cls, origin: Origin, pinned: Pin | None, root: Path) -> Self:
        """Uses a complete cached copy of the pinned model if there is one, without contacting the source."""
        if pinned and (kept := await cls._open_cached(origin, pinned, root)):
            return kept
        # Listing an image means pulling it, so the pin that each manifest gave is kept.
        version = await _transfer.with_retries(lambda: _transfer.version(origin))
        pin_file = (
            root / f"{blake3(f'{version} {origin.label}'.encode()).hexdigest(16)}.pin" if version else None
        )
        if pin_file and not pinned:
            with suppress(OSError, ValueError):
                if kept := await cls._open_cached(
                    origin, Pin.model_validate_json(pin_file.read_text()), root
                ):
                    return kept
        model = cls(origin, await _transfer.with_retries(lambda: _transfer.list(origin)), pinned, root)
        model.folder /= listing.stamp(model._files)
        model._pin_file = pin_file
        await model._fetch(model._texts + model._extras)
        return model

    @classmethod
    async def _open_cached(cls, origin: Origin, pinned: Pin, root: Path) -> Self | None:
        if stamp := Locator.decode(pinned.locator).stamp:
            with suppress(LorakeetError, FileNotFoundError):
                found = await _transfer.list(FolderOrigin(root / stamp, origin.label))
                kept = cls(origin, found, pinned, root / stamp)
                await kept.pin()
                return kept
        return None

    async def fetch_weights(self) -> None:
        with closing(self._origin):
            await super().fetch_weights()
        if self._pin_file:
            with translate_write_errors():
                self._pin_file.write_text((await self.pin()).model_dump_json())

    async def _fetch(self, files: Sequence[File]) -> None:
        limit = asyncio.Semaphore(_MAX_CONCURRENT_FILES)

        async def fetch(file: File) -> None:
            partial = self.folder / f"{file.name}.partial"
            try:
                async with limit:
                    digest = await _transfer.with_retries(
                        lambda: _transfer.copy(self._origin, file, partial, bar.update)
                    )
                await run_blocking(lambda: self._commit_file(partial, file, digest))
            finally:
                partial.unlink(missing_ok=True)

        with translate_write_errors():
            self.folder.mkdir(parents=True, exist_ok=True)
            async with AsyncFileLock(self.folder / "lock"):
                self._check_free_space(files)
                # STAMP does not cover the extra files, so a cached one may be out of date.
                missing = [f for f in files if f in self._extras or not (self.folder / f.name).exists()]
                total = sum(file.size for file in missing)
                with tqdm(
                    desc="Downloading", total=total, unit="B", unit_scale=True, disable=None, leave=False
                ) as bar:
                    await gather_or_cancel(map(fetch, missing))

    def _commit_file(self, partial: Path, file: File, digest: str) -> None:
        """Syncs a file before renaming it into place: a model is too large to hash again at each start."""
        self._digest_file(file).write_text(digest)
        for path in (partial, self._digest_file(file)):
            with path.open("rb") as stream:
                os.fsync(stream)
        partial.rename(self.folder / file.name)

    async def _revision(self) -> str:
        return listing.revision({file.name: self._digest_file(file).read_text() for file in self._files})

    def _digest_file(self, file: File) -> Path:
        return self.folder / f"{file.name}.blake3"


async def open_model(
    source: str,
    storage_paths: StoragePaths,
    credentials: Credentials | None = None,
    pin: Pin | None = None,
    *,
    config_only: bool = False,
) -> Model:
    """Pass `config_only` if `fetch_weights` will not be called: an image's weights then take no disk."""
    scratch = Scratch(
        storage_paths.models, listing.is_model_text_file if config_only else listing.is_model_file
    )
    origin = open_origin(
        source, storage_paths, credentials or {}, pin.locator if pin else "", scratch=scratch
    )
    if isinstance(origin, HubOrigin):
        return await _open_hub_model(origin, pin, storage_paths.hub)
    if isinstance(origin, FolderOrigin):
        return await _FolderModel.open(origin, pin)
    return await _BucketModel.open(origin, pin, storage_paths.models)


async def _open_hub_model(origin: HubOrigin, pin: Pin | None, cache: Path | None) -> Model:
    folder = await _transfer.with_retries(lambda: hub_cache.snapshot(origin, listing.MODEL_TEXT_FILES, cache))
    try:
        found = await _transfer.list(origin)
    except SourceUnavailableError:
        found = await FolderOrigin(folder, origin.label).list()
        if listing.model_weights(found):
            logger.warning("The hub cannot be reached, so %s is served from the cache", origin.label)
            return _HubModel(origin, found, pin, folder, cache)
        found = await _transfer.with_retries(lambda: _transfer.list(origin))
    if extras := [file.name for file in listing.extra_files(found) if not (folder / file.name).exists()]:
        await _transfer.with_retries(lambda: hub_cache.snapshot(origin, extras, cache))
    return _HubModel(origin, found, pin, folder, cache)
