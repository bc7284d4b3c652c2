"""Merges the layers of an OCI image or artifact into one tree of files, without extracting any by name.

A layer's paths are only keys of a dict. The files that may be wanted go to unnamed temporary files, and links
are never followed. So no layer can write or read outside its tree, and a kill leaves nothing behind.
"""

import gzip
import io
import posixpath
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from lorakeet.storage.errors import InvalidImageError
from lorakeet.storage.listing import ADAPTER_CONFIG, File, Listing
from lorakeet.storage.origins.origin import CHUNK_BYTES

MAX_ARCHIVES = 512
MAX_ENTRIES = 100_000
MAX_KEPT_FILES = 512
MAX_EXPANSION = 20
"""Layers may unpack to this many times their size, plus EXPANSION_ALLOWANCE. Weights hardly compress."""
EXPANSION_ALLOWANCE = 256 << 20
_MAX_HEADER_BYTES = 64 << 10
_MAX_PATH_LENGTH = 512
_MAX_DEPTH = 16

_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_MODELCAR_FOLDER = "models"


@dataclass(frozen=True)
class Scratch:
    """Where the files of an archive wait between its listing and their copy, and which of them."""

    folder: Path | None = None
    keep: Callable[[str], bool] = lambda path: False
    max_bytes: int | None = None


@dataclass(frozen=True)
class Member:
    size: int
    layer: str
    """The digest of its layer."""
    is_blob: bool = False
    """It is the whole layer, as `oras push` stores a file."""
    content: IO[bytes] | None = None
    """None for a blob, a link, and a file that was not kept."""


class Tree:
    """Add the layers from the top one down: the first to name a path wins."""

    def __init__(self, label: str, scratch: Scratch) -> None:
        self.members: dict[str, Member] = {}
        self._label, self._scratch = label, scratch
        self._hidden: set[str] = set()
        """What upper layers have deleted. `PATH/` hides only what is below PATH."""
        self._entries = self._kept_files = self._kept_bytes = 0
        self._bytes_left = EXPANSION_ALLOWANCE

    def close(self) -> None:
        for member in list(self.members.values()):
            if member.content:
                member.content.close()

    def check_archives(self, sizes: Sequence[int]) -> None:
        """Refuses, before any download, archives that could not be kept."""
        if len(sizes) > MAX_ARCHIVES:
            raise self._invalid(f"it has more than {MAX_ARCHIVES} layers")
        self._check_budget(sum(sizes) - EXPANSION_ALLOWANCE)

    def add_blob(self, title: str, digest: str, size: int) -> None:
        if (path := self._normalize(title)) and self._is_visible(path):
            self.members[path] = Member(size, digest, is_blob=True)

    def add_archive(self, stream: io.BufferedReader, digest: str, size: int) -> None:
        """Reads a tar archive, plain or gzipped, to the end of `stream`."""
        if (magic := stream.peek(len(_ZSTD))).startswith(_ZSTD):
            raise self._invalid("a layer is compressed with zstd. Push it with gzip, or uncompressed")
        unpacked = cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if magic.startswith(_GZIP) else stream
        reader, deleted = _BoundedReader(unpacked), set[str]()
        self._bytes_left += size * MAX_EXPANSION
        try:
            for entry in self._entries_of(reader):
                folder, name = posixpath.split(path := self._normalize(entry.name))
                if name == _OPAQUE:
                    deleted.add(f"{folder}/")
                elif name.startswith(_WHITEOUT):
                    deleted.add(posixpath.join(folder, name.removeprefix(_WHITEOUT)))
                elif path and not entry.isdir() and self._is_visible(path, replacing=digest):
                    kept = entry.isreg() and not entry.issparse() and self._scratch.keep(path)
                    content = self._keep(reader, entry.size) if kept else None
                    self.members[path] = Member(entry.size, digest, content=content)
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError):
            _drain(stream)  # If it was damaged on its way, its digest will say so.
            raise self._invalid(f"the layer {digest} is not a whole tar archive") from None
        self._hidden |= deleted
        self._bytes_left -= reader.tell()
        _drain(stream)

    def listing(self, folder: str) -> Listing:
        prefix = f"{folder}/" if folder else ""
        below = {path[len(prefix) :]: m for path, m in self.members.items() if path.startswith(prefix)}
        files = [File(name, member.size, member.layer) for name, member in below.items() if "/" not in name]
        return Listing.of(files, sorted({name.partition("/")[0] for name in below if "/" in name}))

    def find_folder(self, named: str) -> str:
        """The path of the source's folder. `named` counts from the top, or else from the default folder.

        The default is a modelcar's `/models`, and below that any folder that is alone in its parent, as
        `oras push REFERENCE FOLDER` leaves it.
        """
        top = self.listing("")
        is_modelcar = _MODELCAR_FOLDER in top.folders and not top.files.keys() & {
            ADAPTER_CONFIG,
            "config.json",
        }
        default = _MODELCAR_FOLDER if is_modelcar else ""
        candidates = [named, posixpath.join(default, named)]
        while not (found := self.listing(default)).files and len(found.folders) == 1:
            default = posixpath.join(default, found.folders[0])
            candidates.append(posixpath.join(default, named))
        if not named:
            return default
        return next((path for path in candidates if self.listing(path) != Listing.of([])), named)

    def _entries_of(self, reader: "_BoundedReader") -> Iterator[tarfile.TarInfo]:
        """When an entry is yielded, `reader` stands at its content."""
        with tarfile.TarFile(fileobj=cast(IO[bytes], reader)) as archive:
            while entry := archive.next():
                self._entries += 1
                if self._entries > MAX_ENTRIES:
                    raise self._invalid(f"it has more than {MAX_ENTRIES:,} files")
                if entry.size < 0 or archive.offset > self._bytes_left:
                    raise self._invalid(f"it unpacks to more than {MAX_EXPANSION} times its size")
                reader.limit = archive.offset + _MAX_HEADER_BYTES
                yield entry
                # tarfile would remember every entry, and every global header.
                archive.members, archive.pax_headers = [], {}  # type: ignore[attr-defined]

    def _keep(self, reader: "_BoundedReader", size: int) -> IO[bytes]:
        self._kept_files += 1
        self._kept_bytes += size
        if self._kept_files > MAX_KEPT_FILES:
            raise self._invalid(f"it has more than {MAX_KEPT_FILES} files of adapters or models")
        self._check_budget(self._kept_bytes)
        if self._scratch.folder:
            self._scratch.folder.mkdir(parents=True, exist_ok=True)
        content = tempfile.TemporaryFile(dir=self._scratch.folder)  # noqa: SIM115 - it lives with the tree
        for start in range(0, size, CHUNK_BYTES):
            content.write(reader.read_exactly(min(CHUNK_BYTES, size - start)))
        content.flush()
        return content

    def _check_budget(self, size: int) -> None:
        if self._scratch.max_bytes is not None and size > self._scratch.max_bytes:
            raise self._invalid(
                f"it holds more than the disk budget for adapters, {self._scratch.max_bytes:,} bytes. "
                "Raise --adapter-disk (spec.adapters.disk)"
            )

    def _normalize(self, name: str) -> str:
        """Empty for a path that no source could name."""
        segments = [segment for segment in name.split("/") if segment not in ("", ".")]
        if ".." in segments:
            raise self._invalid("a path in it has '..'. Push the files from inside their folder")
        usable = len(name) <= _MAX_PATH_LENGTH and len(segments) <= _MAX_DEPTH and name.isprintable()
        return "/".join(segments) if usable else ""

    def _is_visible(self, path: str, replacing: str = "") -> bool:
        """Within the one archive `replacing`, a later entry takes the place of an earlier one."""
        if path in self.members:
            return self.members[path].layer == replacing
        folder = path
        while folder:
            parent = posixpath.dirname(folder)
            if folder in self._hidden or f"{parent}/" in self._hidden or folder in self.members:
                return False
            folder = parent
        return True

    def _invalid(self, problem: str) -> InvalidImageError:
        return InvalidImageError(f"{self._label} cannot be unpacked: {problem}")


def _drain(stream: IO[bytes]) -> None:
    while stream.read(CHUNK_BYTES):
        pass


class _BoundedReader:
    """Lets tarfile read a stream forwards, up to `limit`. It would read a header of any size into memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._position = stream, 0
        self.limit = _MAX_HEADER_BYTES

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.limit - self._position:
            raise ValueError("a header is too large")
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def read_exactly(self, size: int) -> bytes:
        if len(data := self.read(size)) < size:
            raise EOFError
        return data

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("an entry overlaps the one before it")
        while self._position < position:
            self.read_exactly(min(CHUNK_BYTES, position - self._position))
