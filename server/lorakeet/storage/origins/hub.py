"""A folder of a repository on the Hugging Face hub, at one commit."""

import errno
import glob
import posixpath
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils.tqdm import disable_progress_bars

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import Hub
from lorakeet.storage.credentials import normalize_credentials
from lorakeet.storage.errors import (
    DiskFullError,
    SourceDeniedError,
    SourceNotFoundError,
    SourceUnavailableError,
    certificate_problem,
    status_error,
)
from lorakeet.storage.listing import File, Listing, Locator
from lorakeet.storage.origins import web
from lorakeet.storage.origins.origin import Chunks, Origin, run_blocking

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class HubOrigin(Origin):
    def __init__(
        self, source: Hub, label: str, credentials: Credentials, locator: Locator, *, own_rights: bool
    ) -> None:
        self.label, self.commit, self._source = label, locator.commit, source
        credentials = normalize_credentials(credentials, "HF_")
        endpoint = credentials.get("HF_ENDPOINT", "").rstrip("/")
        # None is the process's own token, which is never sent to an endpoint that a Secret chose.
        self._token = credentials.get("HF_TOKEN") or (None if own_rights and not endpoint else False)
        self._api = HfApi(endpoint=endpoint or None, token=self._token)
        self.server = self._api.endpoint

    async def list(self, subfolder: str = "") -> Listing:
        return await run_blocking(lambda: self._list(subfolder))

    def read(self, file: File) -> Chunks:
        url = f"{self.server}/{self._source.repo}/resolve/{self.commit}/{quote(self._path(file.name))}"
        keys = "HF_TOKEN, and that its owner has accepted the repository's terms"
        return web.get(url, build_hf_headers(token=self._token), self.label, keys, proxy=True)

    def locator(self, files: Sequence[File]) -> Locator:
        return Locator(commit=self.commit)

    async def snapshot(self, names: Sequence[str], cache: Path | None) -> Path:
        """Downloads those of `names` that exist to the Hugging Face cache, which also works while the hub is
        down.
        """

        def download() -> Path:
            with self._translate_errors():
                root = self._api.snapshot_download(
                    self._source.repo,
                    revision=self.commit or self._source.revision,
                    allow_patterns=[glob.escape(self._path(name)) for name in names],
                    cache_dir=cache,
                )
            return Path(str(root))

        if not sys.stderr.isatty():
            disable_progress_bars()
        root = await run_blocking(download)
        self.commit = root.name
        return root / self._source.folder

    def _list(self, subfolder: str) -> Listing:
        repo, folder = self._source.repo, self._path(subfolder).rstrip("/")
        with self._translate_errors():
            # Called even if the commit is known: it fails fast, whereas `list_repo_tree` retries for a long
            # time.
            self.commit = str(self._api.model_info(repo, revision=self.commit or self._source.revision).sha)
            entries = list(self._api.list_repo_tree(repo, folder or None, revision=self.commit))
        files = [
            File(posixpath.basename(e.path), e.size, e.blob_id) for e in entries if isinstance(e, RepoFile)
        ]
        return Listing.of(files, [posixpath.basename(e.path) for e in entries if not isinstance(e, RepoFile)])

    def _path(self, name: str) -> str:
        return posixpath.join(self._source.folder, name)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        label = self.label
        try:
            yield
        except errors.GatedRepoError:
            raise SourceDeniedError(
                f"{label} is gated. Accept its terms on the hub, and give that account's token as HF_TOKEN"
            ) from None
        except errors.RepositoryNotFoundError:
            raise SourceNotFoundError(
                f"{label} is not on the hub, or is private. Check its spelling, and HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise SourceNotFoundError(f"{label}: the repository has no such branch, tag or commit") from None
        except errors.HFValidationError:
            raise SourceNotFoundError(f"{label} is not a name that the hub allows") from None
        except errors.HfHubHTTPError as error:
            raise status_error(error.response.status_code, label, "HF_TOKEN") from None
        except Exception as error:
            # The hub's releases use different HTTP libraries, whose errors share no narrower class.
            if isinstance(error, OSError) and error.errno in _WRITE_ERRORS:
                raise DiskFullError(f"{label} cannot be saved: {error.strerror}. Check --cache-dir") from None
            if problem := certificate_problem(error):
                raise SourceDeniedError(f"{label}: {problem}") from None
            cause = type(error.__cause__ or error).__name__
            raise SourceUnavailableError(f"{label}: the hub cannot be reached ({cause})") from None
