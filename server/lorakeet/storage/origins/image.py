"""A folder of an artifact or a container image in an OCI registry, at one manifest."""

import asyncio
import functools
import os
import posixpath
import socket
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Annotated

import msgspec

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import Image
from lorakeet.storage.errors import InvalidImageError
from lorakeet.storage.layers import Scratch, Tree
from lorakeet.storage.listing import File, Listing, Locator, stamp
from lorakeet.storage.origins.origin import CHUNK_BYTES, Chunks, Origin, next_batch, run_blocking, within
from lorakeet.storage.origins.registry import Repository
from lorakeet.storage.transfer import translate_write_errors

_TITLE = "org.opencontainers.image.title"
_ORAS_FOLDER = "io.deis.oras.content.unpack"


class _Platform(msgspec.Struct):
    os: str = ""
    architecture: str = ""


class _Descriptor(msgspec.Struct):
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0)]
    media_type: str = msgspec.field(default="", name="mediaType")
    annotations: dict[str, str] | None = None
    platform: _Platform | None = None

    @property
    def file_name(self) -> str | None:
        """`oras push` calls a plain file a tar layer too, so only its annotations tell the two apart."""
        annotations = self.annotations or {}
        title = annotations.get(_TITLE, "")
        is_archive = annotations.get(_ORAS_FOLDER) == "true" or title.endswith((".tar", ".tar.gz", ".tgz"))
        return title if title and not is_archive else None

    @property
    def is_archive(self) -> bool:
        return not self.file_name and (_TITLE in (self.annotations or {}) or "tar" in self.media_type)


class _Manifest(msgspec.Struct):
    layers: list[_Descriptor] | None = None
    manifests: list[_Descriptor] | None = None
    """Set in an index, which has a manifest for each platform."""


class ImageOrigin(Origin):
    def __init__(
        self,
        source: Image,
        label: str,
        credentials: Credentials,
        locator: Locator,
        scratch: Scratch,
        *,
        own_rights: bool,
    ) -> None:
        self.label, self.server = label, f"oci://{source.registry}"
        self._repository = Repository(source, label, credentials, own_rights=own_rights)
        self._reference = locator.manifest or source.reference or "latest"
        self._source, self._tree = source, Tree(label, scratch)
        self._digest = ""
        self._folder: str | None = None

    async def version(self) -> str:
        self._digest = self._digest or await self._repository.digest_of(self._reference)
        return self._digest

    async def prepare(self, stall_seconds: float) -> None:
        """An archive does not say what it holds, so it is read whole. A plain file's is not read yet."""
        if self._folder is not None:
            return
        layers = await within(stall_seconds, self.label, self._layers())
        self._tree.check_archives([layer.size for layer in layers if layer.is_archive])
        for layer in reversed(layers):
            if layer.file_name:
                self._tree.add_blob(layer.file_name, layer.digest, layer.size)
            elif layer.is_archive:
                await self._unpack(layer, stall_seconds)
        self._folder = await run_blocking(lambda: self._tree.find_folder(self._source.folder))

    async def list(self, subfolder: str = "") -> Listing:
        return await run_blocking(lambda: self._tree.listing(self._path(subfolder).rstrip("/")))

    async def read(self, file: File) -> Chunks:
        member = self._tree.members[self._path(file.name)]
        if member.is_blob:
            async with aclosing(self._repository.blob(member.layer, member.size, self._digest)) as chunks:
                async for chunk in chunks:
                    yield chunk
        elif member.content:
            # Closing it frees its space, so that a large model is not on the disk twice.
            with member.content as content:
                for start in range(0, member.size, CHUNK_BYTES):
                    yield await run_blocking(
                        functools.partial(os.pread, content.fileno(), CHUNK_BYTES, start)
                    )
        else:
            raise InvalidImageError(
                f"{file.name} in {self.label} is a link or a special file. Copy it in instead"
            )

    def locator(self, files: Sequence[File]) -> Locator:
        return Locator(manifest=self._digest, stamp=stamp(files))

    def close(self) -> None:
        self._tree.close()

    def _path(self, name: str) -> str:
        return posixpath.join(self._folder or "", name)

    async def _layers(self) -> Sequence[_Descriptor]:
        self._digest, manifest = await self._manifest(self._digest or self._reference)
        if manifest.manifests:
            _, manifest = await self._manifest(min(manifest.manifests, key=_platform_order).digest)
        return manifest.layers or []

    async def _manifest(self, reference: str) -> tuple[str, _Manifest]:
        digest, body = await self._repository.manifest(reference)
        with suppress(msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return digest, msgspec.json.decode(body, type=_Manifest)
        raise InvalidImageError(f"{self.label} has no OCI or Docker v2 manifest with SHA-256 digests")

    async def _unpack(self, layer: _Descriptor, stall_seconds: float) -> None:
        """Streams a layer to a thread through a socket. Either side ends when the other closes its end."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)

        def unpack() -> None:
            with translate_write_errors(), theirs, theirs.makefile("rb") as stream:
                self._tree.add_archive(stream, layer.digest, layer.size)

        unpacking = asyncio.create_task(run_blocking(unpack))
        try:
            async with aclosing(self._repository.blob(layer.digest, layer.size, self._digest)) as chunks:
                with ours, suppress(ConnectionError):
                    while batch := await next_batch(chunks, self.label, stall_seconds):
                        await asyncio.get_running_loop().sock_sendall(ours, b"".join(batch))
            await unpacking
        finally:
            unpacking.cancel()
            await asyncio.gather(unpacking, return_exceptions=True)


def _platform_order(manifest: _Descriptor) -> tuple[bool, bool]:
    """Every pod must choose alike, whatever it runs on. `unknown` marks an attestation."""
    platform = manifest.platform or _Platform()
    return platform.os == "unknown", (platform.os, platform.architecture) != ("linux", "amd64")
