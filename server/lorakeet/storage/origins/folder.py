"""A folder of this machine, or of a mounted claim."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorakeet.storage.errors import SourceDeniedError, SourceNotFoundError, SourceUnavailableError
from lorakeet.storage.listing import File, Listing
from lorakeet.storage.origins.origin import CHUNK_BYTES, Chunks, Origin, run_blocking


class FolderOrigin(Origin):
    def __init__(self, path: Path, label: str, claim: Path | None = None) -> None:
        """Symlinks out of `claim` are refused, so that whoever can write to it cannot read the pod's own
        files.
        """
        self.path, self.label, self._claim = path, label, claim
        self.server = str(claim or "")

    async def list(self, subfolder: str = "") -> Listing:
        with self._translate_errors():
            return await run_blocking(lambda: self._list(subfolder))

    async def read(self, file: File) -> Chunks:
        with (
            self._translate_errors(),
            await run_blocking(lambda: self._inside(self.path / file.name).open("rb", buffering=0)) as stream,
        ):
            while chunk := await run_blocking(lambda: stream.read(4 * CHUNK_BYTES)):
                yield chunk
            if _file(file.name, os.fstat(stream.fileno())) != file:
                raise SourceUnavailableError(f"{file.name} in {self.label} changed while it was read")

    def _list(self, subfolder: str) -> Listing:
        if self._claim and not self._claim.is_dir():
            raise SourceNotFoundError(
                f"{self.label}: the claim '{self._claim.name}' is not mounted. "
                "Add it to the deployment's spec.adapters.claims"
            )
        entries = [e for e in os.scandir(self._inside(self.path / subfolder)) if e.name.isprintable()]
        files = [_file(entry.name, entry.stat()) for entry in entries if entry.is_file()]
        return Listing.of(files, [entry.name for entry in entries if entry.is_dir()])

    def _inside(self, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if self._claim and not real.is_relative_to(self._claim.resolve()):
            raise SourceDeniedError(
                f"{self.label}: {path.name} is a link out of its claim. Copy it in instead"
            )
        return real

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except NotADirectoryError:
            raise SourceNotFoundError(f"{self.label} is a file. Name the folder that holds it") from None
        except PermissionError:
            raise SourceDeniedError(f"user {os.getuid()} may not read {self.label}. Check its mode") from None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENAMETOOLONG, errno.ELOOP):
                raise SourceNotFoundError(f"{self.label} does not exist. Check its spelling") from None
            raise SourceUnavailableError(f"{self.label} cannot be read: {error.strerror}") from None


def _file(name: str, stat: os.stat_result) -> File:
    return File(name, stat.st_size, str(stat.st_mtime_ns))
