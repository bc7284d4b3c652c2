"""A prefix in a bucket of S3 or GCS, or in a container of Azure Blob Storage."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from obstore import exceptions

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import Bucket
from lorakeet.storage.credentials import normalize_credentials
from lorakeet.storage.errors import SourceDeniedError, SourceNotFoundError
from lorakeet.storage.listing import File, Listing, Locator, stamp
from lorakeet.storage.origins.bucket_errors import to_source_error
from lorakeet.storage.origins.clouds import CLOUDS, Store, open_store
from lorakeet.storage.origins.origin import CHUNK_BYTES, Chunks, Origin, run_blocking
from lorakeet.storage.origins.ranges import read_in_ranges

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta


class BucketOrigin(Origin):
    _store: Store
    """Set by `list`."""

    def __init__(
        self, source: Bucket, label: str, credentials: Credentials, locator: Locator, *, own_rights: bool
    ) -> None:
        self.label, self._source, self._own_rights = label, source, own_rights
        self._cloud = CLOUDS[source.scheme]
        self._credentials = normalize_credentials(credentials, self._cloud.prefix)
        self.server = f"{source.scheme}://{source.bucket} {self._credentials.get(self._cloud.endpoint_key)}"
        self._pinned = locator.versions
        self._read: dict[str, str | None] = {}

    async def list(self, subfolder: str = "") -> Listing:
        with self._translate_errors():
            self._store = await run_blocking(
                lambda: open_store(self._source, self._credentials, own_rights=self._own_rights)
            )
        if self._pinned:
            # Reading object versions needs its own permission. Without it, the current objects may still
            # match.
            with suppress(SourceNotFoundError, SourceDeniedError), self._translate_errors():
                return Listing.of([await self._pinned_file(name) for name in self._pinned])
            self._pinned = {}
        with self._translate_errors():
            found = await self._store.list_with_delimiter_async(self._key(subfolder).rstrip("/") or None)
        return Listing.of(map(_file, found["objects"]), map(posixpath.basename, found["common_prefixes"]))

    def read(self, file: File) -> Chunks:
        """Each range request names the version or the ETag, so that all ranges come from the same object."""
        same: GetOptions = {"version": self._pinned[file.name]} if self._pinned else {"if_match": file.tag}

        async def read_range(start: int, end: int) -> Chunks:
            with self._translate_errors():
                options: GetOptions = {**same, "range": (start, end)} if end - start < file.size else same
                result = await self._store.get_async(self._key(file.name), options=options)
                self._read[file.name] = result.meta["version"]
                async for chunk in result.stream(min_chunk_size=CHUNK_BYTES):
                    yield memoryview(chunk)

        return read_in_ranges(file.size, read_range) if file.size else read_range(0, 0)

    def locator(self, files: Sequence[File]) -> Locator:
        # S3 calls the version "null" where it was written with versioning off; it can be overwritten.
        versions = {f.name: v for f in files if (v := self._read.get(f.name)) and v != "null"}
        return Locator(versions=versions if len(versions) == len(files) else {}, stamp=stamp(files))

    async def _pinned_file(self, name: str) -> File:
        options: GetOptions = {"version": self._pinned[name], "head": True}
        result = await self._store.get_async(self._key(name), options=options)
        return replace(_file(result.meta), name=name)

    def _key(self, name: str) -> str:
        return posixpath.join(self._source.prefix, name)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise to_source_error(error, self.label, self._cloud) from None


def _file(meta: "ObjectMeta") -> File:
    return File(posixpath.basename(meta["path"]), meta["size"], meta["e_tag"] or "*")
