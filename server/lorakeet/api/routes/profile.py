"""A torch profiler trace of the engine's next steps. The app puts it behind the admin token."""

import asyncio
import tempfile
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from lorakeet.api import limits
from lorakeet.api.errors import ApiError
from lorakeet.api.service import service_of

router = APIRouter()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


@router.post("/admin/profile")
async def profile(
    request: Request, steps: Annotated[int, Query(ge=1, le=limits.PROFILE_STEPS)] = 10
) -> Response:
    """Answers once the engine has taken that many steps, so an idle server keeps the caller waiting."""
    service = service_of(request)
    with tempfile.TemporaryDirectory(prefix="lorakeet-profile-") as folder:
        trace = Path(folder) / "trace.json"
        tracing = asyncio.create_task(service.client.profile(steps, str(trace)))
        ends = [
            tracing,
            asyncio.create_task(_wait_for_disconnect(request)),
            asyncio.create_task(service.draining.wait()),
        ]
        done, pending = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        if tracing not in done:
            raise ApiError("the server is shutting down", status=503)
        tracing.result()
        return Response(await asyncio.to_thread(trace.read_bytes), media_type="application/json")
