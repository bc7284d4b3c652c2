"""HTTP requests to hubs, registries and peers."""

import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
from yarl import URL

from lorakeet.storage.errors import SourceUnavailableError, connection_error, status_error
from lorakeet.storage.origins.origin import CHUNK_BYTES, Chunks, run_blocking
from lorakeet.storage.trust import ssl_context

_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


async def get(
    url: str, headers: Mapping[str, str], what: str, keys: str, *, proxy: bool, cas: str = ""
) -> Chunks:
    async with request(url, headers, what, proxy=proxy, cas=cas) as response:
        if response.status != 200:
            raise status_error(response.status, what, keys, response.headers)
        async for chunk in response.content.iter_any():
            yield chunk


@asynccontextmanager
async def request(
    url: str, headers: Mapping[str, str], what: str, *, proxy: bool, cas: str = ""
) -> AsyncIterator[aiohttp.ClientResponse]:
    """A GET. A redirect is followed as it is written, since it may be signed, and to another host without the
    Authorization header.
    """
    context = await run_blocking(lambda: ssl_context(cas))
    try:
        target = URL(url, encoded=True)
        # aiohttp's `trust_env` would also send the logins in the pod's ~/.netrc.
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            for _ in range(_MAX_REDIRECTS):
                async with session.get(
                    target,
                    headers=headers,
                    allow_redirects=False,
                    proxy=proxy_for(str(target)) if proxy else None,
                    ssl=context,
                    read_bufsize=CHUNK_BYTES,
                ) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        yield response
                        return
                following = target.join(URL(response.headers["Location"], encoded=True))
                if following.origin() != target.origin():
                    headers = {key: value for key, value in headers.items() if key.lower() != "authorization"}
                target = following
    except aiohttp.ClientPayloadError:
        raise SourceUnavailableError(f"{what} was cut off") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise connection_error(error, what) from None
    raise SourceUnavailableError(f"{what} redirects more than {_MAX_REDIRECTS} times")


def proxy_for(url: str) -> str | None:
    """By HTTPS_PROXY, HTTP_PROXY and NO_PROXY."""
    parsed = URL(url, encoded=True)
    proxy = urllib.request.getproxies().get(parsed.scheme)
    return proxy if proxy and not urllib.request.proxy_bypass(f"{parsed.host}:{parsed.port}") else None
