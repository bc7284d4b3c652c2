"""A folder of a repository on the Hugging Face hub, at one commit.

Two routes of its API are called directly. huggingface_hub has one HTTP client for the process, so it could
not trust one Secret's CA for that Secret alone, and its calls cannot be cancelled.
"""

import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeVar
from urllib.parse import quote

import msgspec
from huggingface_hub import constants
from huggingface_hub.utils._headers import build_hf_headers
from yarl import URL

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import CA_KEY, Hub
from lorakeet.storage.credentials import normalize_credentials
from lorakeet.storage.errors import (
    SourceDeniedError,
    SourceError,
    SourceNotFoundError,
    SourceUnavailableError,
    status_error,
)
from lorakeet.storage.listing import File, Listing, Locator
from lorakeet.storage.origins import web
from lorakeet.storage.origins.origin import Chunks, Origin
from lorakeet.storage.trust import private_cas

T = TypeVar("T")

_MAX_ANSWER_BYTES = 16 << 20
_MAX_ENTRIES = 100_000


class _Revision(msgspec.Struct):
    sha: str


class _Entry(msgspec.Struct):
    type: str
    path: str
    size: int = 0
    oid: str = ""


class HubOrigin(Origin):
    def __init__(
        self, source: Hub, label: str, credentials: Credentials, locator: Locator, *, own_rights: bool
    ) -> None:
        self.label, self.source, self._pinned = label, source, locator
        self.commit = locator.commit or _as_commit(source.revision or "")
        credentials = normalize_credentials(credentials, "HF_")
        own_rights = own_rights and credentials.keys().isdisjoint(("HF_ENDPOINT", CA_KEY))
        endpoint = URL(credentials.get("HF_ENDPOINT", constants.ENDPOINT))
        self.server = str(endpoint if own_rights else endpoint.with_user(None)).rstrip("/")
        self.token = credentials.get("HF_TOKEN") or (None if own_rights else False)
        """As huggingface_hub takes it: None is the process's own token, and False is none."""
        self.cas = private_cas(credentials)

    async def list(self, subfolder: str = "") -> Listing:
        """The hub limits calls to its API far more than downloads, so a pin's files are listed with none."""
        if self._pinned.commit and self._pinned.sizes:
            return Listing.of(File(name, size) for name, size in self._pinned.sizes.items())
        if not self.commit:
            ref = f"/revision/{quote(self.source.revision, safe='')}" if self.source.revision else ""
            self.commit = (await self._call(self._api_url(ref), _Revision))[0].sha
        return await self._tree(subfolder)

    def read(self, file: File) -> Chunks:
        url = f"{self.server}/{self.source.repo}/resolve/{quote(self.commit)}/{quote(self.path(file.name))}"
        keys = "HF_TOKEN, and that its owner has accepted the repository's terms"
        return web.get(url, build_hf_headers(token=self.token), self.label, keys, proxy=True, cas=self.cas)

    def locator(self, files: Sequence[File]) -> Locator:
        # A listing made from a pin has no tags to take a fingerprint of.
        kept = self._pinned.fingerprint if self._pinned.sizes else ""
        return Locator(commit=self.commit, sizes={file.name: file.size for file in files}, fingerprint=kept)

    def path(self, name: str) -> str:
        return posixpath.join(self.source.folder, name)

    def error(self, status: int, headers: Mapping[str, str]) -> SourceError:
        """The hub answers 401 for a repository that does not exist, as for a private one."""
        code, label = headers.get("X-Error-Code"), self.label
        if code == "GatedRepo":
            return SourceDeniedError(
                f"{label} is gated. Accept its terms on the hub, and give that account's token as HF_TOKEN"
            )
        if code == "RevisionNotFound":
            return SourceNotFoundError(f"{label}: the repository has no such branch, tag or commit")
        bad_token = "Invalid credentials" in headers.get("X-Error-Message", "")
        if code == "RepoNotFound" or (status == 401 and not bad_token):
            return SourceNotFoundError(
                f"{label} is not on the hub, or is private. Check its spelling, and HF_TOKEN"
            )
        return status_error(status, label, "HF_TOKEN", headers)

    async def _tree(self, subfolder: str) -> Listing:
        folder = quote(self.path(subfolder).rstrip("/"), safe="")
        url: str | None = self._api_url(f"/tree/{quote(self.commit)}/{folder}".rstrip("/"))
        entries: list[_Entry] = []
        while url:
            page, url = await self._call(url, list[_Entry])
            if len(entries := entries + page) > _MAX_ENTRIES:
                raise SourceUnavailableError(f"{self.label} has more than {_MAX_ENTRIES:,} files in a folder")
        files = [File(posixpath.basename(e.path), e.size, e.oid) for e in entries if e.type == "file"]
        return Listing.of(files, [posixpath.basename(e.path) for e in entries if e.type != "file"])

    def _api_url(self, route: str) -> str:
        return f"{self.server}/api/models/{self.source.repo}{route}"

    async def _call(self, url: str, answer: type[T]) -> tuple[T, str | None]:
        """Returns the answer, and the URL of its next page."""
        if constants.HF_HUB_OFFLINE:
            raise SourceUnavailableError(f"{self.label}: the hub is not asked while HF_HUB_OFFLINE is set")
        headers, body = build_hf_headers(token=self.token), bytearray()
        async with web.request(url, headers, self.label, proxy=True, cas=self.cas) as response:
            if response.status != 200:
                raise self.error(response.status, response.headers)
            while len(body) <= _MAX_ANSWER_BYTES and (chunk := await response.content.readany()):
                body += chunk
            link = response.links.get("next")
        # Only the link's query is taken, so that the token goes to no other host.
        following = f"{url.partition('?')[0]}?{URL(link['url']).raw_query_string}" if link else None
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(body, type=answer), following
        raise SourceUnavailableError(f"{self.label}: the endpoint's answer is not the hub's")


def _as_commit(revision: str) -> str:
    return revision if re.fullmatch(r"[0-9a-f]{40}", revision) else ""
