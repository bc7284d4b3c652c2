"""One HTTP download."""

from collections.abc import Mapping

import aiohttp

from lorakeet.storage.errors import (
    SourceDeniedError,
    SourceUnavailableError,
    certificate_problem,
    status_error,
)
from lorakeet.storage.origins.origin import CHUNK_BYTES, Chunks


async def get(url: str, headers: Mapping[str, str], what: str, keys: str, *, proxy: bool) -> Chunks:
    """A redirect to another host, such as the hub's CDN, is followed without the Authorization header."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), trust_env=proxy) as session,
            session.get(url, headers=headers, read_bufsize=CHUNK_BYTES) as response,
        ):
            if response.status != 200:
                raise status_error(response.status, what, keys)
            async for chunk in response.content.iter_any():
                yield chunk
    except aiohttp.ClientPayloadError:
        raise SourceUnavailableError(f"{what} was cut off") from None
    except aiohttp.ClientError as error:
        if problem := certificate_problem(error):
            raise SourceDeniedError(f"{what}: {problem}") from None
        raise SourceUnavailableError(f"{what} cannot be reached ({type(error).__name__})") from None
