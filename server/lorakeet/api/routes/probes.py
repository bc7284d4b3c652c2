"""Probes and metrics, for the kubelet and Prometheus. They need no API key."""

from fastapi import APIRouter, Request, Response

from lorakeet.api.errors import ApiError
from lorakeet.api.service import service_of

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
    return Response(service_of(request).metrics.text(), media_type="text/plain; version=0.0.4; charset=utf-8")
