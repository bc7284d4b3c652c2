"""A client for one repository of an OCI registry, on the ORAS project's Python SDK.

The SDK logs in and asks for manifests. Blobs are streamed with its token by `web`, which can be cancelled.
"""

import functools
import hashlib
import inspect
import logging
import re
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import requests
from oras.auth import TokenAuth
from oras.auth.utils import get_basic_auth
from oras.provider import Registry
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import DOCKER_CONFIG_KEY, Image
from lorakeet.storage.credentials import is_true, normalize_credentials
from lorakeet.storage.errors import (
    SourceDeniedError,
    SourceNotFoundError,
    SourceUnavailableError,
    connection_error,
    status_error,
)
from lorakeet.storage.origins import web
from lorakeet.storage.origins.logins import DOCKER_HUB, Login, find_login, own_login
from lorakeet.storage.origins.origin import Chunks, run_blocking
from lorakeet.storage.trust import private_cas, ssl_context

MAX_MANIFEST_BYTES = 4 << 20
_TIMEOUT_SECONDS = 30.0
_ACCEPT = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.manifest.v1",
        "oci.image.index.v1",
        "docker.distribution.manifest.v2",
        "docker.distribution.manifest.list.v2",
    )
)
_LOOPBACK = r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?"

# It would log what a token server answers, which may quote the login.
logging.getLogger("oras.logger").disabled = True


class _ServerError(Exception):
    def __init__(self, response: requests.Response) -> None:
        self.response = response


class _Adapter(HTTPAdapter):
    """Gives the SDK's requests our CAs, a timeout and a bound on the size of an answer."""

    def __init__(self, cas: str) -> None:
        self._context = ssl_context(cas)
        super().__init__()

    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host, {**pool, "ssl_context": self._context}

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        """The context verifies. This would add certifi's CAs to it again for each connection."""

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> requests.Response:
        proxy = web.proxy_for(request.url or "")
        response = super().send(request, timeout=_TIMEOUT_SECONDS, proxies={"all": proxy} if proxy else {})
        with response:
            response._content = response.raw.read(MAX_MANIFEST_BYTES + 1, decode_content=True)
        # The SDK would take a token server's outage for a refusal.
        if response.status_code == 429 or response.status_code >= 500:
            raise _ServerError(response)
        return response


@functools.lru_cache(maxsize=64)
def _session(cas: str) -> requests.Session:
    """Shared, to reuse connections. It keeps no cookie, and reads no login from the pod's ~/.netrc."""
    session = requests.Session()
    session.trust_env = False
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Adapter(cas))
    return session


class _Auth(TokenAuth):  # type: ignore[misc]
    """Answers whichever challenge comes: the SDK has a class for each, and must be told which to use."""

    def __init__(self, session: requests.Session, login: Login | None) -> None:
        super().__init__()
        self.session, self._tls_verify, self._login = session, True, login
        self.headers: dict[str, str] = {}
        """The Authorization header that answered the last challenge."""
        if login:
            self.set_basic_auth(*login)

    def get_auth_header(self) -> dict[str, str]:
        return self.headers

    def authenticate_request(
        self, original: requests.Response, headers: dict[str, str], refresh: bool = False
    ) -> tuple[dict[str, str], bool]:
        challenge = original.headers.get("WWW-Authenticate", "")
        if re.match(r'(?i)bearer .*realm="', challenge):
            self.headers, _ = super().authenticate_request(original, {}, refresh=True)
        elif challenge and self._login:
            self.headers = {"Authorization": f"Basic {get_basic_auth(*self._login)}"}
        # With nothing to add, the SDK asks once more, and then returns the refusal instead of raising.
        return headers | self.headers, True


class _Sdk(Registry):  # type: ignore[misc]
    # Without its own retries, which sleep for two minutes.
    do_request = inspect.unwrap(Registry.do_request)


@functools.lru_cache(maxsize=4096)
def _client(repository_url: str, login: Login | None, cas: str) -> _Sdk:
    """One for each repository and login, which keeps its token. Following a tag then spares a 401."""
    sdk = _Sdk()
    sdk.session = _session(cas)
    sdk.auth = _Auth(sdk.session, login)
    return sdk


class Repository:
    def __init__(self, image: Image, label: str, credentials: Credentials, *, own_rights: bool) -> None:
        self._image, self._label = image, label
        self._credentials = normalize_credentials(credentials, "OCI_", DOCKER_CONFIG_KEY)
        self._cas = private_cas(self._credentials)
        self._scheme = "http" if is_true(self._credentials, "OCI_PLAIN_HTTP") else "https"
        self._login: Login | None = None
        if config := self._credentials.get(DOCKER_CONFIG_KEY):
            self._login = find_login(config, DOCKER_CONFIG_KEY, image)
        elif own_rights and not self._credentials:
            # The pod's own login is never shown to a server that a Secret vouched for, or sent in the clear.
            self._login = own_login(image)
        self._keys = (
            f"the login for {image.registry} in {DOCKER_CONFIG_KEY}"
            if self._login
            else f"its spelling, or give a login for {image.registry} in a Secret's {DOCKER_CONFIG_KEY}"
        )

    async def digest_of(self, reference: str) -> str:
        """Asks with HEAD, which registries do not count as a pull. The digest's header is optional."""
        response = await run_blocking(lambda: self._request_manifest("HEAD", reference))
        digest = response.headers.get("Docker-Content-Digest", "")
        return digest if re.fullmatch(r"sha256:[0-9a-f]{64}", digest) else (await self.manifest(reference))[0]

    async def manifest(self, reference: str) -> tuple[str, bytes]:
        """Returns its digest and its bytes."""
        body = (await run_blocking(lambda: self._request_manifest("GET", reference))).content
        if len(body) > MAX_MANIFEST_BYTES:
            raise SourceUnavailableError(
                f"{self._label}: its manifest is over {MAX_MANIFEST_BYTES >> 20} MiB"
            )
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        if reference.startswith("sha256:") and digest != reference:
            raise SourceUnavailableError(f"{self._label}: the registry sent other bytes than {reference}")
        return digest, body

    async def blob(self, digest: str, size: int, manifest: str) -> Chunks:
        """Raises at the end if the bytes have another digest. `manifest` is asked for to renew a token."""
        actual, received = hashlib.sha256(), 0
        async with aclosing(self._download(digest, manifest)) as chunks:
            async for chunk in chunks:
                if (received := received + len(chunk)) > size:
                    break
                await run_blocking(functools.partial(actual.update, chunk))
                yield chunk
        if received != size or f"sha256:{actual.hexdigest()}" != digest:
            raise SourceUnavailableError(f"{self._label}: the registry sent other bytes than {digest}")

    async def _download(self, digest: str, manifest: str) -> Chunks:
        for may_renew in (True, False):
            url, headers = self._url("blobs", digest), self._sdk.auth.headers
            async with web.request(url, headers, self._label, proxy=True, cas=self._cas) as response:
                if response.status == 200:
                    async for chunk in response.content.iter_any():
                        yield chunk
                    return
            if response.status != 401 or not may_renew:
                what = f"a layer of {self._label}"
                raise status_error(response.status, what, self._keys, response.headers)
            await self.digest_of(manifest)

    @functools.cached_property
    def _sdk(self) -> _Sdk:
        return _client(self._url("manifests", ""), self._login, self._cas)

    def _url(self, kind: str, reference: str) -> str:
        host, repository = self._image.registry, self._image.repository
        if host in DOCKER_HUB:
            host, repository = DOCKER_HUB[-1], repository if "/" in repository else f"library/{repository}"
        return f"{self._scheme}://{host}/v2/{repository}/{kind}/{reference}"

    def _request_manifest(self, method: str, reference: str) -> requests.Response:
        def request() -> Any:
            headers = {"Accept": _ACCEPT, **self._sdk.auth.headers}
            return self._sdk.do_request(self._url("manifests", reference), method, headers=headers)

        with self._translate_errors():
            try:
                response: requests.Response = request()
            except requests.exceptions.SSLError as error:
                # As Docker does, a registry on this machine may speak plain HTTP.
                if not (_speaks_no_tls(error) and re.fullmatch(_LOOPBACK, self._image.registry)):
                    raise
                self._scheme = "http"
                response = request()
        if response.status_code == 404:
            raise SourceNotFoundError(
                f"{self._label}: the registry has no {reference} in that repository. Check its spelling"
            )
        if response.status_code != 200:
            raise status_error(response.status_code, self._label, self._keys)
        return response

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except _ServerError as error:
            response = error.response
            raise status_error(response.status_code, self._label, self._keys, response.headers) from None
        except (requests.JSONDecodeError, AttributeError):
            raise SourceUnavailableError(
                f"{self._label}: the registry's token server sent no token"
            ) from None
        except (OSError, ValueError, HTTPError) as error:
            if _speaks_no_tls(error):
                raise SourceDeniedError(
                    f"{self._label}: the registry does not speak TLS. To allow that, set OCI_PLAIN_HTTP=true"
                ) from None
            raise connection_error(error, self._label) from None


def _speaks_no_tls(error: Exception) -> bool:
    """OpenSSL's releases have these two ways to say that the answer was no TLS record."""
    return bool(re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|record layer failure", str(error)))
