from fastapi import APIRouter, Request, Response

from lorakeet.api.bodies import Chat, Completion
from lorakeet.api.guard import GuardedRoute
from lorakeet.api.inference.handler import RequestHandler
from lorakeet.api.service import service_of

router = APIRouter(route_class=GuardedRoute)


@router.post("/v1/completions")
async def complete(body: Completion, request: Request) -> Response:
    return RequestHandler(service_of(request), body, body_bytes=len(await request.body()))


@router.post("/v1/chat/completions")
async def chat(body: Chat, request: Request) -> Response:
    return RequestHandler(service_of(request), body, body_bytes=len(await request.body()))
