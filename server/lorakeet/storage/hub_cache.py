"""Downloads a base model with huggingface_hub, into the cache that other programs share."""

import errno
import glob
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from filelock import FileLock
from huggingface_hub import HfApi, constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import disable_progress_bars

from lorakeet.storage.errors import DiskFullError, SourceNotFoundError, connection_error
from lorakeet.storage.origins.hub import HubOrigin
from lorakeet.storage.origins.origin import run_blocking
from lorakeet.storage.trust import ssl_context

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


async def snapshot(origin: HubOrigin, names: Sequence[str], cache: Path | None) -> Path:
    """Downloads those of `names` that exist, and returns their folder. What is cached needs no hub."""

    def download() -> Path:
        with _translate_errors(origin):
            if origin.cas:
                _trust(origin.cas)
            _remove_abandoned_downloads(cache or Path(constants.HF_HUB_CACHE), origin.source.repo)
            root = HfApi(endpoint=origin.server, token=origin.token).snapshot_download(
                origin.source.repo,
                revision=origin.commit or origin.source.revision,
                allow_patterns=[glob.escape(origin.path(name)) for name in names],
                cache_dir=cache,
            )
        return Path(str(root))

    if not sys.stderr.isatty():
        disable_progress_bars()
    root = await run_blocking(download)
    origin.commit = root.name
    return root / origin.source.folder


def _trust(cas: str) -> None:
    """Replaces the library's one client. Only base models use it, and those are not a tenant's to choose."""
    # Its releases use different HTTP libraries, so the class is taken from the client that it made.
    client = huggingface_hub.get_session()
    huggingface_hub.set_client_factory(
        lambda: type(client)(
            verify=ssl_context(cas), event_hooks=client.event_hooks, follow_redirects=True, timeout=None
        )
    )


def _remove_abandoned_downloads(cache: Path, repo: str) -> None:
    """A killed download leaves `ETAG.RANDOM.incomplete`, never to be resumed. A live one holds its lock."""
    name = repo_folder_name(repo_id=repo, repo_type="model")
    for partial in (cache / name / "blobs").glob("*.*.incomplete"):
        lock = cache / ".locks" / name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError, NotImplementedError), FileLock(lock, timeout=0):
            partial.unlink()


@contextmanager
def _translate_errors(origin: HubOrigin) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise SourceNotFoundError(f"{origin.label} is not a name that the hub allows") from None
    except Exception as error:
        # The hub's releases use different HTTP libraries, whose errors share no narrower class.
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError):
                raise origin.error(cause.response.status_code, cause.response.headers) from None
        if isinstance(error, OSError) and error.errno in _WRITE_ERRORS:
            raise DiskFullError(
                f"{origin.label} cannot be saved: {error.strerror}. Check --cache-dir"
            ) from None
        raise connection_error(error.__cause__ or error, origin.label) from None
