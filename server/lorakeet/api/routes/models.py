from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from lorakeet.api.bodies import Body, Name
from lorakeet.api.calls import call_of
from lorakeet.api.errors import ApiError
from lorakeet.api.guard import GuardedRoute
from lorakeet.api.service import Service, service_of
from lorakeet.storage.errors import SourceDeniedError, SourceNotFoundError

router = APIRouter(route_class=GuardedRoute)


class Unload(Body):
    lora_name: Name

    no_effect = frozenset({"lora_int_id", "is_3d_lora_weight"})


class Load(Unload):
    lora_path: Name
    load_inplace: bool = False


def _model_cards(request: Request) -> list[dict[str, object]]:
    """`root` is the source for its owner, and the name for anyone else."""
    service, caller = service_of(request), call_of(request.scope).caller
    models: list[tuple[str, str, str | None]] = [
        (name, service.source if caller.owns(None) else name, None) for name in service.base_names
    ]
    models += [
        (name, entry.stable.source if caller.owns(entry) else name, service.base_names[0])
        for name, entry in service.registry.entries.items()
        if caller.may_call(entry)
    ]
    shared = {
        "object": "model",
        "created": service.started_at,
        "owned_by": "lorakeet",
        "max_model_len": service.client.info.max_model_len,
    }
    return [{"id": name, "root": root, "parent": parent, **shared} for name, root, parent in models]


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": _model_cards(request)})


@router.get("/v1/models/{name:path}")
async def get_model(name: str, request: Request) -> Response:
    for card in _model_cards(request):
        if card["id"] == name:
            return JSONResponse(card)
    raise ApiError(
        f"there is no model {name[:100]!r}; /v1/models lists them", "model", 404, "model_not_found"
    )


def require_runtime_adapters(request: Request) -> Service:
    service = service_of(request)
    if not service.runtime_adapters:
        raise ApiError(f"{request.url.path} is off: serve with --allow-runtime-adapters", status=404)
    if call_of(request.scope).tenant:
        # A load reads any source with the server's own rights, and its refusals tell which names exist.
        raise ApiError(
            "a tenant's key cannot load, unload or pause adapters", status=403, code="permission_denied"
        )
    return service


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: Load, request: Request) -> Response:
    try:
        await require_runtime_adapters(request).registry.load(
            body.lora_name, body.lora_path, replace=body.load_inplace
        )
    except SourceNotFoundError as error:
        raise ApiError(str(error), "lora_path", 404) from None
    except SourceDeniedError as error:
        raise ApiError(str(error), "lora_path", 403) from None
    return PlainTextResponse(f"Success: adapter '{body.lora_name}' is loaded.\n")


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: Unload, request: Request) -> Response:
    require_runtime_adapters(request).registry.unload(body.lora_name)
    return PlainTextResponse(f"Success: adapter '{body.lora_name}' is unloaded.\n")
