"""Brings adapters from their sources into the disk cache."""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from lorakeet.common import sources
from lorakeet.common.catalog import Credentials, Pin
from lorakeet.common.errors import AdapterError
from lorakeet.common.tenants import Confinement
from lorakeet.storage import following, listing, subfolders
from lorakeet.storage.disk import DiskCache, file_stats
from lorakeet.storage.errors import (
    DiskFullError,
    RevisionLostError,
    SourceDeniedError,
    SourceError,
    SourceNotFoundError,
    SourceUnavailableError,
)
from lorakeet.storage.layers import Scratch
from lorakeet.storage.origins.folder import FolderOrigin
from lorakeet.storage.origins.opening import open_origin
from lorakeet.storage.origins.origin import Origin
from lorakeet.storage.paths import StoragePaths
from lorakeet.storage.pointers import reject_lfs_pointers
from lorakeet.storage.transfer import Transfer, gather_or_cancel

logger = logging.getLogger(__name__)

FETCHES_PER_SERVER = 8
_PEER_TIMEOUT_SECONDS = 3.0
_CONFINED = "The source is outside its tenant's sources, so the pods' own rights are not used"


class AdapterStore:
    def __init__(self, storage_paths: StoragePaths, disk_bytes: int | None = None, workers: int = 1) -> None:
        self.disk = DiskCache(storage_paths.adapters, disk_bytes)
        self._executor = ThreadPoolExecutor(workers, "digest")
        self.transfer = Transfer(self._executor)
        self._storage_paths = storage_paths
        self._fetch_limits = WeakValueDictionary[str, asyncio.Semaphore]()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self.disk.close()

    async def fetch(
        self,
        source: str,
        credentials: Credentials,
        confinement: Confinement | None = None,
        *,
        expected: Pin | None = None,
        fingerprint: str = "",
    ) -> Pin:
        """Downloads what the source holds now, and returns its pin.

        It always reads the source, even if the files are cached: that proves that these credentials have
        access. With `expected`, other bytes raise RevisionLostError; its locator, if it has one, selects an
        earlier state of the source. With a probe's `fingerprint`, the source must still list as it did then.
        """
        locator, revision = (expected.locator, expected.revision) if expected else ("", None)
        try:
            return await self.transfer.with_retries(
                lambda: self._download(
                    self._open(source, credentials, locator, confinement), revision, fingerprint
                )
            )
        except SourceDeniedError as error:
            if confinement and not sources.covers(confinement.sources, source):
                raise SourceDeniedError(f"{error}. {_CONFINED}") from None
            raise

    async def probe(
        self, source: str, credentials: Credentials, pin: Pin, confinement: Confinement | None = None
    ) -> following.Probe:
        """Compares what the source lists now with what it listed for `pin`. One attempt, and no download."""
        origin = self._open(source, credentials, "", confinement)
        async with self._fetch_limit(origin):
            version = await self.transfer.version(origin)
            listed = version or await self._fingerprint(origin)
        pinned = listing.Locator.decode(pin.locator)
        return following.compare(pinned.manifest or pinned.fingerprint, listed, atomic=bool(version))

    async def restore(
        self,
        source: str,
        credentials: Credentials,
        pin: Pin,
        peers: Sequence[Origin],
        confinement: Confinement | None = None,
    ) -> None:
        """Puts a pinned revision in the cache, from its source or from a peer. The caller must hold it.

        The cache and the peers give it to whoever knows its digest. So `pin` must be one that `fetch`
        returned for this adapter, never one that a tenant wrote.
        """
        if await self._verify_cached(pin.revision):
            return
        try:
            await self.transfer.with_retries(
                lambda: self._download(
                    self._open(source, credentials, pin.locator, confinement),
                    pin.revision,
                )
            )
        except DiskFullError:
            raise
        except SourceError as error:
            copies = [FolderOrigin(folder, str(folder)) for folder in self.disk.copies(pin.revision)]
            if await self._download_from_any([*copies, *peers], pin.revision):
                logger.warning(
                    "%s no longer gives %s, so it was copied from another server", source, pin.revision
                )
            elif isinstance(error, SourceNotFoundError | RevisionLostError):
                raise RevisionLostError(
                    f"{source} no longer holds {pin.revision}, and no other server has it. "
                    "Put the files back, or resolve the source again to serve what it holds now"
                ) from None
            else:
                raise

    async def source_changed(
        self, source: str, credentials: Credentials, pin: Pin, confinement: Confinement | None = None
    ) -> bool:
        """Whether an unversioned source has been written to since it was pinned. It downloads nothing."""
        pinned = listing.Locator.decode(pin.locator).stamp
        if not pinned:
            return False
        try:
            origin = self._open(source, credentials, pin.locator, confinement)
            async with self._fetch_limit(origin):
                if await self.transfer.version(origin):
                    return False  # The pinned manifest is still there.
                files = listing.adapter_files(await self.transfer.list(origin), source)
            return pinned not in (listing.stamp(files), listing.stamp(listing.without_extras(files)))
        except (SourceError, AdapterError):
            return True

    async def expand(self, pattern: str) -> dict[str, str]:
        return await subfolders.expand_pattern(self.transfer, self._storage_paths, pattern)

    def _open(
        self, source: str, credentials: Credentials, locator: str, confinement: Confinement | None
    ) -> Origin:
        scratch = Scratch(self._storage_paths.adapters, listing.is_adapter_file, self.disk.budget_bytes)
        return open_origin(source, self._storage_paths, credentials, locator, confinement, scratch)

    async def _fingerprint(self, origin: Origin) -> str:
        return following.fingerprint(listing.adapter_files(await self.transfer.list(origin), origin.label))

    async def _download(self, origin: Origin, revision: str | None = None, fingerprint: str = "") -> Pin:
        async with self._fetch_limit(origin), AsyncExitStack() as stack:
            stack.callback(origin.close)
            found = await self.transfer.list(origin)
            if revision is None and not listing.has_adapter(found):
                await self._reject_nested_adapters(origin, found)
            try:
                files = listing.adapter_files(found, origin.label)
            except AdapterError as error:
                raise RevisionLostError(str(error)) if revision else error from None
            version, listed = await self.transfer.version(origin), following.fingerprint(files)
            if fingerprint not in ("", version or listed):
                raise SourceUnavailableError(f"{origin.label} is still being written to")
            async with self.disk.staging(sum(file.size for file in files), origin.label) as folder:
                digests = await self._copy(origin, files, folder)
                if fingerprint and await self._fingerprint(origin) != listed:
                    raise SourceUnavailableError(f"{origin.label} is still being written to")
                if revision not in (None, listing.revision(digests)):
                    # A pin of release 0.1 does not cover the extra files, so it is served without them.
                    for name in digests.keys() & listing.EXTRA_FILES:
                        (folder / name).unlink()
                        del digests[name]
                    files = listing.without_extras(files)
                actual = listing.revision(digests)
                if revision not in (None, actual):
                    raise RevisionLostError(f"{origin.label} holds {actual}, not {revision}")
                reject_lfs_pointers(folder, files, origin.label, AdapterError)
                self.disk.commit(folder, actual, sum(file.size for file in files))
        locator = origin.locator(files)
        if not (version or locator.fingerprint):
            locator = replace(locator, fingerprint=listed)
        return Pin(revision=actual, locator=locator.encode())

    async def _reject_nested_adapters(self, origin: Origin, found: listing.Listing) -> None:
        """Names the subfolders that hold adapters. None is chosen for the user: a run may have several."""
        folders = [name for name in found.folders if not listing.is_checkpoint(name)]
        if paths := await subfolders.find_adapters(self.transfer, origin, folders):
            raise AdapterError(
                f"{origin.label} holds no adapter of its own, but has one in {listing.summarize(paths)}. "
                f"Name the subfolder, as in {sources.join(origin.label, paths[0])}"
            )

    async def _copy(
        self, origin: Origin, files: Sequence[listing.File], folder: Path | None
    ) -> dict[str, str]:
        """Returns each file's digest. With no `folder`, the files are only hashed."""
        copies = (self.transfer.copy(origin, file, folder and folder / file.name) for file in files)
        return {file.name: digest for file, digest in zip(files, await gather_or_cancel(copies), strict=True)}

    async def _verify_cached(self, revision: str) -> bool:
        """Hashes a cached copy that is not known to be intact, and removes it if it is damaged."""
        if revision not in self.disk.sizes:
            return False
        if self.disk.has(revision):
            return True
        origin = FolderOrigin(self.disk.folder(revision), "the cache")
        before = file_stats(origin.path)
        with suppress(SourceError):
            files = list((await self.transfer.list(origin)).files.values())
            if listing.revision(await self._copy(origin, files, None)) == revision:
                self.disk.mark_verified(revision, before)
        # Another load of the same revision may have replaced the folder meanwhile.
        if self.disk.has(revision):
            return True
        logger.warning("The cached copy of %s is damaged, and will be fetched again", revision)
        await self.disk.remove(revision)
        return False

    async def _download_from_any(self, origins: Sequence[Origin], revision: str) -> bool:
        async def has_revision(origin: Origin) -> bool:
            with suppress(SourceError, TimeoutError):
                return bool(await asyncio.wait_for(origin.list(), _PEER_TIMEOUT_SECONDS))
            return False

        for origin, has_it in zip(origins, await gather_or_cancel(map(has_revision, origins)), strict=True):
            if has_it:
                with suppress(SourceError):
                    return bool(await self._download(origin, revision))
        return False

    def _fetch_limit(self, origin: Origin) -> asyncio.Semaphore:
        """One semaphore for each remote server, so that a slow one delays only its own fetches."""
        return self._fetch_limits.setdefault(origin.server, asyncio.Semaphore(FETCHES_PER_SERVER))


@asynccontextmanager
async def fetch_once(source: str, storage_paths: StoragePaths) -> AsyncIterator[tuple[str, Path]]:
    """An adapter's revision, and its files in a folder that is removed afterwards."""
    with (
        tempfile.TemporaryDirectory(prefix="lorakeet-") as folder,
        closing(AdapterStore(StoragePaths(Path(folder), storage_paths.claims_dir))) as store,
    ):
        revision = (await store.fetch(source, {})).revision
        yield revision, store.disk.folder(revision)
