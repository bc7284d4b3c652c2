"""A revision in the disk cache of another pod of the same deployment."""

import msgspec

from lorakeet.common.admin_token import AdminToken
from lorakeet.storage.errors import SourceUnavailableError
from lorakeet.storage.listing import File, Listing
from lorakeet.storage.origins import web
from lorakeet.storage.origins.origin import Chunks, Origin


class PeerOrigin(Origin):
    def __init__(self, peer: str, revision: str, token: AdminToken) -> None:
        self.label = self.server = peer
        self._url = f"{peer}/admin/revisions/{revision}"
        self._token = token

    async def list(self, subfolder: str = "") -> Listing:
        """A peer lists all files at once, by their paths, and no subfolder."""
        body = b"".join([chunk async for chunk in self._get(self._url)])
        try:
            sizes = msgspec.json.decode(body, type=dict[str, int])
        except msgspec.DecodeError:
            raise SourceUnavailableError(
                f"{self.label} answered with something other than a list of files"
            ) from None
        return Listing.of(File(name, size) for name, size in sizes.items())

    def read(self, file: File) -> Chunks:
        return self._get(f"{self._url}/{file.name}")

    def _get(self, url: str) -> Chunks:
        return web.get(url, self._token.headers(), self.label, "the admin token", proxy=False)
