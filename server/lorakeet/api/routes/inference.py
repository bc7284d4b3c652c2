from fastapi import APIRouter, Request, Response

from lorakeet.api.bodies import NO_STATE
from lorakeet.api.errors import ApiError
from lorakeet.api.guard import GuardedRoute
from lorakeet.api.inference.handler import RequestHandler
from lorakeet.api.inference.protocols.base import ApiRequest
from lorakeet.api.inference.protocols.chat import Chat
from lorakeet.api.inference.protocols.completions import Completion
from lorakeet.api.inference.protocols.messages import Messages
from lorakeet.api.inference.protocols.responses import Responses
from lorakeet.api.service import service_of

router = APIRouter(route_class=GuardedRoute)


async def _generate(body: ApiRequest, request: Request) -> Response:
    return RequestHandler(service_of(request), body, body_bytes=len(await request.body()))


@router.post("/v1/completions")
async def complete(body: Completion, request: Request) -> Response:
    return await _generate(body, request)


@router.post("/v1/chat/completions")
async def chat(body: Chat, request: Request) -> Response:
    return await _generate(body, request)


@router.post("/v1/responses")
async def create_response(body: Responses, request: Request) -> Response:
    return await _generate(body, request)


@router.post("/v1/messages")
async def create_message(body: Messages, request: Request) -> Response:
    return await _generate(body, request)


async def _refuse_stored_state(request: Request) -> Response:
    raise ApiError(f"{request.method} {request.scope['path'][:200]} needs stored state, and {NO_STATE}")


for path in ("/v1/responses/resp_{rest:path}", "/v1/conversations", "/v1/conversations/{rest:path}"):
    router.add_api_route(
        path, _refuse_stored_state, methods=["GET", "POST", "DELETE"], include_in_schema=False
    )
