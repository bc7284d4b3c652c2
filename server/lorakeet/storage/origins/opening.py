"""From the text of a source to its origin."""

from lorakeet.common import sources
from lorakeet.common.catalog import Credentials
from lorakeet.common.tenants import Confinement
from lorakeet.storage.errors import SourceDeniedError, SourceNotFoundError
from lorakeet.storage.layers import Scratch
from lorakeet.storage.listing import Locator
from lorakeet.storage.origins.bucket import BucketOrigin
from lorakeet.storage.origins.folder import FolderOrigin
from lorakeet.storage.origins.hub import HubOrigin
from lorakeet.storage.origins.origin import Origin
from lorakeet.storage.paths import StoragePaths


def open_origin(
    text: str,
    storage_paths: StoragePaths,
    credentials: Credentials,
    locator: str = "",
    confinement: Confinement | None = None,
    scratch: Scratch | None = None,
) -> Origin:
    """With a pin's locator, the origin shows the pinned files if its source keeps history.

    The pod's own rights are its cloud identity, hub token, registry logins and claims. With a `confinement`
    they are used only for that tenant's sources.
    """
    own_rights = confinement is None or sources.covers(confinement.sources, text)
    match source := sources.parse_argument(text):
        case sources.Hub():
            return HubOrigin(source, text, credentials, Locator.decode(locator), own_rights=own_rights)
        case sources.Bucket():
            # An az:// prefix names no account, so it stands for the pod's own alone.
            if confinement and source.scheme == "az" and "AZURE_STORAGE_ACCOUNT_NAME" in credentials:
                own_rights = False
            return BucketOrigin(source, text, credentials, Locator.decode(locator), own_rights=own_rights)
        case sources.Image():
            from lorakeet.storage.origins.image import ImageOrigin  # its SDK is slow to import

            return ImageOrigin(
                source,
                text,
                credentials,
                Locator.decode(locator),
                scratch or Scratch(),
                own_rights=own_rights,
            )
        case sources.Folder(path):
            return FolderOrigin(path, text)
        case sources.Claim(claim, path):
            if not own_rights:
                raise SourceDeniedError(f"{text} may not be read, and no Secret opens a claim")
            if storage_paths.claims_dir is None:
                raise SourceNotFoundError(
                    f"{text} names a claim, but there is no --claims-dir. Name a folder"
                )
            root = storage_paths.claims_dir.absolute() / claim
            granted = map(sources.prefix_segments, confinement.sources if confinement else [f"pvc://{claim}"])
            folders = ["/".join(prefix[2:]) for prefix in granted if prefix[:2] == ("pvc", claim)]
            return FolderOrigin(root / path, text, root, folders)
