"""A folder of this machine, or of a mounted claim."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lorakeet.storage.errors import SourceDeniedError, SourceNotFoundError, SourceUnavailableError
from lorakeet.storage.listing import File, Listing
from lorakeet.storage.origins.origin import CHUNK_BYTES, Chunks, Origin, run_blocking

# With Linux's O_PATH, passing through a folder needs no right to list it.
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class FolderOrigin(Origin):
    def __init__(
        self, path: Path, label: str, claim: Path | None = None, readable: Sequence[str] = ("",)
    ) -> None:
        """Symlinks out of the `readable` folders of `claim` are refused, so that whoever can write there
        cannot read the pod's own files, or another tenant's.
        """
        self.path, self.label, self._claim, self._readable = path, label, claim, readable
        self.server = str(claim or "")

    async def list(self, subfolder: str = "") -> Listing:
        with self._translate_errors(subfolder):
            return await run_blocking(lambda: self._list(self.path / subfolder))

    async def read(self, file: File) -> Chunks:
        with self._translate_errors(file.name), await run_blocking(lambda: self._stream(file)) as stream:
            while chunk := await run_blocking(lambda: stream.read(4 * CHUNK_BYTES)):
                yield chunk
            if _file(file.name, os.fstat(stream.fileno())) != file:
                raise SourceUnavailableError(f"{file.name} in {self.label} changed while it was read")

    def check_readable(self, files: Sequence[File]) -> None:
        """For files that a library will open in place: safetensors calls an unreadable one missing."""
        for file in files:
            with self._translate_errors(file.name):
                self._stream(file).close()

    def _stream(self, file: File) -> BinaryIO:
        return os.fdopen(self._open(self.path / file.name), "rb", buffering=0)

    def _list(self, folder: Path) -> Listing:
        if self._claim and not self._claim.is_dir():
            raise SourceNotFoundError(
                f"{self.label}: the claim '{self._claim.name}' is not mounted. "
                "Add it to the deployment's spec.adapters.claims"
            )
        files, folders = [], []
        with ExitStack() as stack:
            stack.callback(os.close, descriptor := self._open(folder, os.O_DIRECTORY))
            for entry in stack.enter_context(os.scandir(descriptor)):
                if not entry.name.isprintable():
                    continue
                if entry.is_symlink() and not self._resolve(folder / entry.name):
                    # Nothing is told of its target. It is refused if it is opened, as either.
                    files.append(File(entry.name, 0))
                    folders.append(entry.name)
                elif entry.is_file():
                    files.append(_file(entry.name, entry.stat()))
                elif entry.is_dir():
                    folders.append(entry.name)
        return Listing.of(files, folders)

    def _resolve(self, path: Path) -> Path | None:
        """The path with no link in it, or None if that may not be read."""
        real = Path(os.path.realpath(path))
        if not self._claim:
            return real
        claim = self._claim.resolve()
        return real if any(real.is_relative_to(claim / folder) for folder in self._readable) else None

    def _open(self, path: Path, flags: int = 0) -> int:
        """Opens the resolved path a segment at a time, so as not to follow a link swapped in since."""
        if not (real := self._resolve(path)):
            bounds = "its claim" if "" in self._readable else "this tenant's sources"
            raise SourceDeniedError(
                f"{self.label}: {path.name} is a link out of {bounds}. Copy it in instead"
            )
        with ExitStack() as stack:
            parent = None
            for name in real.parts[:-1]:
                stack.callback(os.close, parent := os.open(name, _PASS_THROUGH, dir_fd=parent))
            return os.open(real.parts[-1], os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, dir_fd=parent)

    @contextmanager
    def _translate_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotADirectoryError:
            raise SourceNotFoundError(f"{self.label} is a file. Name the folder that holds it") from None
        except PermissionError:
            raise SourceDeniedError(self._describe_denial(name)) from None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENAMETOOLONG, errno.ELOOP):
                raise SourceNotFoundError(f"{self.label} does not exist. Check its spelling") from None
            raise SourceUnavailableError(f"{self.label} cannot be read: {error.strerror}") from None

    def _describe_denial(self, name: str) -> str:
        """Names the file, or the folder above it, whose mode is in the way."""
        denied = f"user {os.geteuid()} may not read {f'{name} in ' if name else ''}{self.label}"
        path = self.path / name
        for blocked in (path, *path.parents):
            with suppress(OSError):
                found = blocked.stat()
                return (
                    f"{denied}: {'it' if blocked == path else f'the folder {blocked.name}'} has mode "
                    f"{stat.S_IMODE(found.st_mode):04o} and belongs to user {found.st_uid}. "
                    "Run `chmod -R a+rX` on the folder where it is written"
                )
        return denied


def _file(name: str, found: os.stat_result) -> File:
    return File(name, found.st_size, str(found.st_mtime_ns))
