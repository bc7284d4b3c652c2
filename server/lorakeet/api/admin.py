"""The routes for the operator, gateways and peer pods: see common/catalog.py and common/routing.py."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, ValidationError
from yarl import URL

from lorakeet.api.registry.errors import refusal
from lorakeet.api.registry.registry import Registry
from lorakeet.api.tenants.callers import Callers
from lorakeet.api.tenants.peers import Peers
from lorakeet.api.threads import ThreadManager
from lorakeet.common.admin_token import AdminToken
from lorakeet.common.catalog import Admission, Candidate, Catalog, Pin, Report
from lorakeet.common.errors import LorakeetError
from lorakeet.common.routing import ADDRESS_ONLY, PEER_HEADER, Occupancy
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import SchedulerStats
from lorakeet.storage.disk import file_stats

M = TypeVar("M", bound=BaseModel)

FEATURES = ["tenants", "preflight"]


def require_token(token: AdminToken) -> Callable[[Request], Awaitable[None]]:
    async def check(request: Request) -> None:
        if not token.accepts(request.headers.get("authorization", "")):
            raise HTTPException(401, "this route needs the admin token", {"WWW-Authenticate": "Bearer"})

    return check


def _own_url(request: Request) -> str:
    host, port = request.scope["server"]
    return str(URL.build(scheme="http", host=host, port=port))


def admin_router(
    registry: Registry,
    engine: EngineClient,
    threads: ThreadManager,
    token: AdminToken,
    model_pin: Pin,
    ready: Callable[[], bool],
    callers: Callers,
    peers: Peers,
) -> APIRouter:
    router = APIRouter(prefix="/admin", dependencies=[Depends(require_token(token))], include_in_schema=False)
    load = {"running": 0, "waiting": 0}
    engine.subscribe(
        SchedulerStats, lambda gauges: load.update(running=gauges.running, waiting=gauges.waiting)
    )

    @router.get("/report")
    async def report() -> Response:
        failures = registry.failures()
        return _json(
            Report(
                catalog_number=registry.catalog_number,
                model=model_pin,
                held=registry.tiers.held(),
                failed=failures.pop("", {}),
                failed_by_tenant=failures,
                features=FEATURES,
                host_budget_bytes=engine.info.adapter_host_bytes,
                running=load["running"],
                waiting=load["waiting"] + registry.waiting,
                cpu=threads.report(),
            )
        )

    @router.put("/catalog")
    async def catalog(request: Request) -> Response:
        registry.apply(await read_body(request, Catalog))
        return await report()

    @router.post("/admit")
    @router.post("/admit-confined")
    async def admit(request: Request) -> Response:
        try:
            return _json(Admission(admitted=await registry.admit(await read_body(request, Candidate))))
        except LorakeetError as error:
            return _json(Admission(refusal=refusal(error)))

    @router.get("/occupancy")
    async def occupancy(request: Request) -> Response:
        url = _own_url(request)
        peers.introduce(url, request.headers.get(PEER_HEADER, ""))
        names = () if ADDRESS_ONLY in request.query_params else registry.residents().warm
        return _json(
            Occupancy(
                url=url,
                ready=ready(),
                catalog_number=registry.catalog_number,
                requests=load["running"] + load["waiting"] + registry.waiting,
                models=[*registry.base_names, *names],
                has_tenants=callers.tenancy is not None,
            )
        )

    @router.post("/ledger")
    async def ledger(request: Request) -> Response:
        try:
            return Response(peers.answer(await request.body(), _own_url(request)))
        except msgspec.DecodeError as error:
            raise HTTPException(400, str(error)) from None

    def file_sizes(revision: str) -> dict[str, int]:
        """The peer verifies the digest itself, so a copy that this pod has not verified may be served."""
        if revision not in registry.disk.sizes:
            raise HTTPException(404, "this pod does not hold that revision")
        return {name: size for name, (size, _, _) in file_stats(registry.disk.folder(revision)).items()}

    @router.get("/revisions/{revision}")
    async def revision_listing(revision: str) -> dict[str, int]:
        return file_sizes(revision)

    @router.get("/revisions/{revision}/{name:path}")
    async def revision_file(revision: str, name: str) -> FileResponse:
        if name not in file_sizes(revision):
            raise HTTPException(404, "that revision has no such file")
        return FileResponse(registry.disk.folder(revision) / name)

    return router


async def read_body(request: Request, model: type[M]) -> M:
    """Read only after the token was checked. FastAPI's own error would repeat the input, credentials too."""
    try:
        return model.model_validate_json(await request.body())
    except ValidationError as error:
        first = error.errors()[0]
        raise HTTPException(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _json(model: BaseModel) -> Response:
    return Response(model.model_dump_json(), media_type="application/json")
