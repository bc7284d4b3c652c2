"""The HTTP client for the admin routes of one deployment's servers and gateways."""

import asyncio
from dataclasses import dataclass, field
from typing import TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError

from lorakeet_operator.reconcile.leadership import Leadership

_TIMEOUT_SECONDS = 5

ResponseT = TypeVar("ResponseT", bound=BaseModel)


class PodError(Exception):
    """A call to a pod failed. The message quotes no request or response: they may hold credentials."""


@dataclass
class PodClient:
    session: aiohttp.ClientSession
    leadership: Leadership
    token: str = field(default="", repr=False)

    async def call(
        self,
        method: str,
        url: str,
        response_type: type[ResponseT],
        *,
        body: bytes | None = None,
        timeout: float = _TIMEOUT_SECONDS,
    ) -> ResponseT:
        if method != "GET":
            await self.leadership.held()
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        try:
            async with (
                asyncio.timeout(timeout),
                self.session.request(
                    method, url, data=body, headers=headers, allow_redirects=False
                ) as response,
            ):
                if response.status != 200:
                    raise PodError(f"it answers the operator with HTTP {response.status}")
                return response_type.model_validate_json(await response.read())
        except TimeoutError:
            raise PodError(f"it does not answer the operator within {timeout:g} s") from None
        except ValidationError:
            raise PodError(f"its answer is not a valid {response_type.__name__}") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise PodError(f"the operator's call to it fails ({type(error).__name__})") from None
