"""A torch profiler trace of the engine's next steps. The app puts it behind the admin token."""

import asyncio
import tempfile
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from lorakeet.api import limits
from lorakeet.api.service import service_of

router = APIRouter()


@router.post("/admin/profile")
async def profile(
    request: Request, steps: Annotated[int, Query(ge=1, le=limits.PROFILE_STEPS)] = 10
) -> Response:
    """Answers once the engine has taken that many steps, so an idle server keeps the caller waiting."""
    with tempfile.TemporaryDirectory(prefix="lorakeet-profile-") as folder:
        trace = Path(folder) / "trace.json"
        await service_of(request).client.profile(steps, str(trace))
        return Response(await asyncio.to_thread(trace.read_bytes), media_type="application/json")
