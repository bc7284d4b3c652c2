"""From the text of a source to its origin."""

from lorakeet.common import sources
from lorakeet.common.catalog import Credentials
from lorakeet.storage.errors import SourceNotFoundError
from lorakeet.storage.listing import Locator
from lorakeet.storage.origins.bucket import BucketOrigin
from lorakeet.storage.origins.folder import FolderOrigin
from lorakeet.storage.origins.hub import HubOrigin
from lorakeet.storage.origins.origin import Origin
from lorakeet.storage.paths import StoragePaths


def open_origin(
    text: str, storage_paths: StoragePaths, credentials: Credentials, locator: str = ""
) -> Origin:
    """With a pin's locator, the origin shows the pinned files if its source keeps history."""
    match source := sources.parse_argument(text):
        case sources.Hub():
            return HubOrigin(source, text, credentials, Locator.decode(locator))
        case sources.Bucket():
            return BucketOrigin(source, text, credentials, Locator.decode(locator))
        case sources.Folder(path):
            return FolderOrigin(path, text)
        case sources.Claim(claim, path):
            if storage_paths.claims_dir is None:
                raise SourceNotFoundError(
                    f"{text} names a claim, but there is no --claims-dir. Name a folder"
                )
            root = storage_paths.claims_dir.absolute() / claim
            return FolderOrigin(root / path, text, root)
