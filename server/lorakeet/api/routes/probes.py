"""Probes and metrics, for the kubelet and Prometheus. They need no API key by default."""

from fastapi import APIRouter, Request, Response

from lorakeet.api.calls import call_of
from lorakeet.api.errors import ApiError
from lorakeet.api.service import service_of
from lorakeet.common.routing import VIA_GATEWAY

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    if reason := service_of(request).unhealthy():
        raise ApiError(reason, status=503)
    return Response()


@router.get("/ready")
async def ready(request: Request) -> Response:
    if reason := service_of(request).unready():
        raise ApiError(reason, status=503)
    return Response()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """They name every tenant and adapter. So a tenant's key gets that tenant's series alone, and a gateway's
    public port gets nothing without a key.
    """
    service, call = service_of(request), call_of(request.scope)
    through_gateway = any(VIA_GATEWAY in via for via in request.headers.getlist("via"))
    if service.metrics_need_key or (service.callers.tenancy and through_gateway):
        call.authenticate()
    elif service.callers.tenancy:
        call.authenticate(required=False)
    text = service.metrics.tenants.text_of([call.tenant]).encode() if call.tenant else service.metrics.text()
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
